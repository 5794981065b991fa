"""Whole experiments: they call the stages, and return reports."""
