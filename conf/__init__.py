"""Hydra's configs, installed as `advsieve.conf`."""
