defaults:
  - mnist_hardened
  - _self_

hardening:
  average: 0
training:
  epochs: 12
  batch_size: 64
  rate: 0.2
  muon: 0
  weight_decay: 5.0e-4
