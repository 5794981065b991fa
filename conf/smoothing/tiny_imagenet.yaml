images: 6000
sigma: 0.25
consistency: 10  # the weight on agreement between two draws
training:
  epochs: 1
  batch_size: 64
  rate: 0.005
  one_cycle: true
  weight_decay: 3.0e-4
  smoothing: 0
  shift: 4
  flip: true
