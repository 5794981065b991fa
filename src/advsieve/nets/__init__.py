"""Classifiers, λ regressors, and the small models that detectors fit to their features."""
