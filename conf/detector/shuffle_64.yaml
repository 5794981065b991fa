# ShuffleDetect with the grid that measured best on 64-pixel images. It is still near chance there.
defaults:
  - shuffle
  - _self_

grid: 2
turn: true
