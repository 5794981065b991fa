# For a GPU, with experiment=hardened.
defaults:
  - cifar10_hardened
  - _self_

widths: [128, 320, 512]
hardening:
  steps: 7
training:
  epochs: 50
  batch_size: 512
  rate: 0.4
  shift: 4
