widths: [16, 32, 64]
training:
  epochs: 6
  batch_size: 128
  rate: 0.2
  one_cycle: true
  weight_decay: 5.0e-4
  shift: 2
  flip: false
