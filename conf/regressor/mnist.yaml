# The NSS paper's recipe.
widths: [16, 32, 64]
batch_norm: false
dropout: 0.0
training:
  epochs: 64
  batch_size: 128
  rate: 0.01
