widths: [32, 128, 256]
activation: silu
hardening:
  eps_scale: 1.1
training:
  epochs: 24
  batch_size: 256
  rate: 0.8
  muon: 0.05
  one_cycle: true
  weight_decay: 1.0e-4
  smoothing: 0
  shift: 1
  flip: true
