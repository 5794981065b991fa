# @package _global_
# Every step at a tiny size. Its figures mean nothing.
defaults:
  - nss_paper
  - _self_

classifier:
  widths: [8, 16, 32]
  training: {epochs: 2}
dataset: {defence: 100}
purifier: {pairs: 100}
regressor:
  training: {epochs: 4}
attack: {steps: 5}
suite:
  cw_steps: 10
nss_paper:
  limit: 12
  epochs: 1
  hardening: {steps: 1}
  white_steps: [7, 20]
  sweep_scales: [0.5, 1.69]
  sweep_steps: [7]
