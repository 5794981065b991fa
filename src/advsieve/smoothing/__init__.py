"""Randomized smoothing (Cohen et al. 2019) with a denoiser (Salman et al. 2020): the source of proofs."""
