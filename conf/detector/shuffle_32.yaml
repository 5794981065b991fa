# ShuffleDetect with the grid that measured best on 32-pixel images. It is still near chance there.
defaults:
  - shuffle
  - _self_

grid: 3
turn: true
