defaults:
  - fgsm
  - _self_

norm: l2
