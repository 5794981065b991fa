"""BM3D with the threshold that a CNN predicts, and how that CNN is trained."""
