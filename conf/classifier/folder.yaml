defaults:
  - as_is
