# @package _global_
# An adversarially trained classifier that flags what it is unsure of. It needs no repair.
defaults:
  - override /classifier: ${dataset}_hardened
  - override /detector: margin
  - override /smoothing: none
  - override /purifier: none
