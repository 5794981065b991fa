"""Purifiers: modules from images to images, one method a file."""
