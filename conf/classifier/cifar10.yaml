widths: [40, 144, 192]
activation: silu
training:
  epochs: 16
  batch_size: 256
  rate: 0.8
  muon: 0.08
  one_cycle: true
  weight_decay: 1.0e-4
  smoothing: 0.2
  shift: 2
  flip: true
