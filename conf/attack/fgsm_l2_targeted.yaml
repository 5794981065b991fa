defaults:
  - fgsm_l2
  - _self_

targeted: true
