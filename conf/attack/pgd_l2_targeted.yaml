defaults:
  - pgd_l2
  - _self_

targeted: true
