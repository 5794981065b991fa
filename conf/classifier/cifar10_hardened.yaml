widths: [32, 96, 160]
hardening:
  steps: 2
  travel: 2.5
  eps_scale: 1.0
training:
  epochs: 12
  batch_size: 128
  rate: 0.25
  one_cycle: true
  weight_decay: 5.0e-4
  shift: 2
  flip: true
