defaults:
  - fgsm
  - _self_

targeted: true
