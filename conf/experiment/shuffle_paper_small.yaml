# @package _global_
# Every step at a tiny size. Its figures mean nothing.
defaults:
  - shuffle_paper
  - _self_

limit: 2
dataset:
  size: 64
suite:
  steps: 3
  cw_steps: 8
  attacks:
    evolution: {generations: 2, population: 4}
    evolution_targeted: {generations: 2, population: 4}
    deepfool: {rivals: 1}
shuffle_paper:
  networks: [resnet50]
  shuffles: 6
  patches: [16, 32]
