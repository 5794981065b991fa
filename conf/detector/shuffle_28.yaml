# ShuffleDetect with the grid that measured best on 28-pixel images. It is still near chance there.
defaults:
  - shuffle
  - _self_

grid: 2
shuffles: 23
