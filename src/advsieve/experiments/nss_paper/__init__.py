"""The NSS paper's experiments."""
