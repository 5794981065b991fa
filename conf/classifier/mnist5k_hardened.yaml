defaults:
  - mnist_hardened
  - _self_

training:
  epochs: 12
  batch_size: 64
