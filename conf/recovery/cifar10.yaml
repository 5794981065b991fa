images: 30000
training:
  epochs: 10
  batch_size: 128
  rate: 0.1
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 2
  flip: true
