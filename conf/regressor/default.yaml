widths: [16, 32, 64]
batch_norm: true
dropout: 0.2
training:
  epochs: 8
  batch_size: 64
  rate: 0.1
  one_cycle: true
  weight_decay: 5.0e-4
  flip: true
