defaults:
  - mnist5k
