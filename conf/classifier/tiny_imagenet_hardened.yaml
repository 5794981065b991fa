defaults:
  - tiny_imagenet
  - _self_

training:
  epochs: 6
