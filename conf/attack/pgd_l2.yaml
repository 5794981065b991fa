defaults:
  - pgd
  - _self_

norm: l2
