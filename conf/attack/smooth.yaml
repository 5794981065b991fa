knows: classifier
norm: linf
steps: 20
eps_scale: 1
threat:
  _target_: advsieve.Subspace
  share: 0.375  # of each side: a 12×12 grid for 32×32
  only: null  # or brightness, or colour
