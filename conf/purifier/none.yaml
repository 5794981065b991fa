# @package _global_
# Flagged images keep the classifier's label.
purifier: null
