images: 20000
attack_steps: 5
training:
  epochs: 3
  batch_size: 128
  rate: 0.2
  muon: 0.025
  one_cycle: true
  weight_decay: 1.0e-4
  shift: 2
  flip: true
