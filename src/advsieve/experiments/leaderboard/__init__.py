"""Detectors and purifiers side by side."""
