defaults:
  - smooth
  - _self_

eps_scale: 0.375
threat: {share: 1, only: brightness}
