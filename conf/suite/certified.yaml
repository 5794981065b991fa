# What is proved of the smoothed classifier, beside what an attack on it leaves.
attacks: {}
certification:
  images: 500  # the first of those within the limit
  sigma: 0.25
  alpha: 0.001
  draws: 1000
  denoiser: bm3d  # or null
  steps: 10  # of L2 PGD, at the radii σ and 2σ
  attack_draws: 8  # for each gradient
  votes: 100  # that label an attacked image
