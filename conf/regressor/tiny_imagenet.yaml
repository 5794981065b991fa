# The NSS paper's recipe.
widths: [16, 32, 64, 64]
batch_norm: true
dropout: 0.3
training:
  epochs: 128
  batch_size: 32
  rate: 0.01
