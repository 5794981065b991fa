images: 2500
attack_steps: 4
training:
  epochs: 2
  batch_size: 64
  rate: 0.005
  one_cycle: true
  weight_decay: 1.0e-4
  shift: 4
  flip: true
