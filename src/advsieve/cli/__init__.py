"""The command line: Hydra's config in, stage calls out."""
