widths: [16, 48, 96]
contrast: 20
hardening:
  steps: 4
  travel: 4
  eps_scale: 1.1
  average: 0.1
training:
  epochs: 8
  batch_size: 128
  rate: 0.4
  muon: 0.04
  one_cycle: true
  weight_decay: 1.0e-4
  shift: 1
  flip: false
