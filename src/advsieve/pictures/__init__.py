"""From picture files to what a classifier sees, and back."""
