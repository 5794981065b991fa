"""The steps of training and evaluation: typed arguments in, artefacts out."""
