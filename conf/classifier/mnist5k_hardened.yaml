widths: [16, 48, 96]
contrast: 20
hardening:
  steps: 4
  travel: 4
  eps_scale: 1.1
  average: 0
training:
  epochs: 12
  batch_size: 64
  rate: 0.2
  one_cycle: true
  weight_decay: 5.0e-4
  shift: 1
  flip: false
