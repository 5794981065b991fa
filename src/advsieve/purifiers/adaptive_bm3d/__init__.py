"""BM3D at the strength that a CNN expects to give the right label, and how that CNN is trained."""
