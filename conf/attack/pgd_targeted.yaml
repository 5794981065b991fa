defaults:
  - pgd
  - _self_

targeted: true
