defaults:
  - tiny_imagenet
  - _self_

hardening:
  steps: 2
  travel: 2.5
  eps_scale: 1.0
