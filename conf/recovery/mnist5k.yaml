images: 2500
training:
  epochs: 7
  batch_size: 64
  rate: 0.1
  one_cycle: true
  weight_decay: 1.0e-3
  shift: 1
  flip: false
