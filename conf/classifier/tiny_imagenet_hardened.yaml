defaults:
  - tiny_imagenet
  - _self_

training:
  epochs: 6
  rate: 0.02
