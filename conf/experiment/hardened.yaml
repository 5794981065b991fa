# @package _global_
# An adversarially trained classifier that flags what it is unsure of. It needs no repair.
defaults:
  - override /hardening: one_step
  - override /classifier: ${dataset}_hardened
  - override /detector: margin
  - override /smoothing: none
  - override /purifier: none

classifier:
  finetune: true  # weights that are given are a start, not the result
