"""The default detector: colour statistics together with the classifier's response to views of the image."""
