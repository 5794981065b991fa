widths: [16, 32, 64]
training:
  epochs: 12
  batch_size: 64
  rate: 0.15
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 2
  flip: false
