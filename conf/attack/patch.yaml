knows: classifier
norm: linf
eps: 1
steps: 30
travel: 5
threat:
  _target_: advsieve.Patch
  share: 0.025  # of the pixels: 5×5 of 32×32
