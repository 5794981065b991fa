defaults:
  - cw
  - _self_

targeted: true
