# For a GPU, with experiment=hardened.
defaults:
  - cifar10_hardened
  - _self_

widths: [128, 320, 512]
training:
  epochs: 50
  batch_size: 512
  muon: 0.05
  shift: 4
