# @package _global_
# Every step at a tiny size. Its figures mean nothing.
defaults:
  - leaderboard
  - _self_

limit: 20
dataset:
  defence: 200
attack:
  steps: 5
suite:
  attacks:
    pgd: {steps: 5}
    pgd_faint: {steps: 2}
    pgd_l2: {steps: 5}
    cw: {steps: 10}
    square: {queries: 20}
leaderboard:
  audited: 4
  matched: [fourier]
  effort:
    attacks: [joint]
    steps: 5
  detectors:
    fused: {lessons: 100}
    shuffle: {shuffles: 5}
    magnet: {steps: 50}
