images: 10000
training:
  epochs: 6
  batch_size: 128
  rate: 0.05
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 4
  flip: true
