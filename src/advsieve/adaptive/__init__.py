"""Attacks that know the guard, and checks on those attacks."""
