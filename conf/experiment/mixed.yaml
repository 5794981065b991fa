# @package _global_
# The classifier stays as it is, and a robust companion decides wherever it is sure.
defaults:
  - override /hardening@companion.hardening: one_step
  - override /classifier@companion: ${dataset}_hardened
  - override /smoothing: none
  - override /purifier: none

give_up: null  # the clean accuracy that the companion may cost; null is 0.07
companion:
  # With a name or weights it is taken as it is. With neither it is trained here: the built-in network if
  # the recipe has widths, and otherwise a copy of the classifier.
  name: null
  _target_: null
  weights: null
  mean: null
  std: null
  finetune: false
