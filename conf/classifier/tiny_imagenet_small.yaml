widths: [16, 48, 96, 160]
training:
  epochs: 20
  batch_size: 128
  rate: 0.4
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 4
  flip: true
