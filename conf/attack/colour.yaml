defaults:
  - smooth
  - _self_

eps_scale: 2
threat: {share: 0.25, only: colour}
