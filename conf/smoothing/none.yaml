# @package _global_
# Certificates are then for the classifier as it is.
smoothing: null
