images: 55000
training:
  epochs: 5
  batch_size: 128
  rate: 0.1
  one_cycle: true
  weight_decay: 5.0e-4
  shift: 1
  flip: false
