"""BM3D (Dabov et al. 2007) with a threshold per image and channel."""
