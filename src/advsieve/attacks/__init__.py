"""Attacks, and the one wrapper that holds them to their budget."""
