# ShuffleDetect with a statistical stop.
defaults:
  - shuffle
  - _self_

error_rate: 0.03
