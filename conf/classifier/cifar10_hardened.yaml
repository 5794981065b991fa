widths: [32, 112, 192]
activation: silu
training:
  epochs: 14
  batch_size: 256
  rate: 0.8
  muon: 0.07
  one_cycle: true
  weight_decay: 1.0e-4
  smoothing: 0
  shift: 1
  flip: true
