# @package _global_
# Every stage at a tiny size, to check an installation. Its guard is not worth keeping.
defaults:
  - override /smoothing: mnist

smoothing:
  images: 128
classifier:
  training:
    epochs: 2
regressor:
  training:
    epochs: 4
recovery:
  images: 300
  training:
    epochs: 2
dataset:
  defence: 100
  pairs: 100
attack:
  steps: 5
