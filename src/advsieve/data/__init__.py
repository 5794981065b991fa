"""Data sets in the forms that users have them, cut into disjoint splits."""
