images: 30000
training:
  epochs: 8
  batch_size: 128
  rate: 0.15
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 2
  flip: true
