defaults:
  - mnist
