"""The NSS paper's purifier: BM3D with the threshold that a CNN predicts."""
