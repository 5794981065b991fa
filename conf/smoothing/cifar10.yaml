images: 50000
sigma: 0.25
consistency: 10  # the weight on agreement between two draws
training:
  epochs: 2
  batch_size: 64
  rate: 0.1
  muon: 0.025
  one_cycle: true
  weight_decay: 3.0e-4
  smoothing: 0
  shift: 2
  flip: true
