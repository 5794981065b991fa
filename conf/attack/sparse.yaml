knows: classifier
norm: linf
eps: 1
steps: 20
travel: 8
random_start: false
threat:
  _target_: advsieve.Sparse
  share: 0.01  # of the pixels
