# Train classifier.name further on the data set, with a fresh head if it has other classes.
finetune: true
training:
  epochs: 10
  batch_size: 32
  rate: 0.004
  one_cycle: true
  weight_decay: 1.0e-4
  shift: 2
  flip: false
