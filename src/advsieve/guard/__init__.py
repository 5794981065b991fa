"""The one object that is both measured and deployed, with its record, its threshold and its files."""
