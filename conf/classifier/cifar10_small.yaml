widths: [32, 96, 160]
training:
  epochs: 24
  batch_size: 128
  rate: 0.25
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 2
  flip: true
