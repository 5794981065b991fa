# @package _global_
# The NSS paper's guard by its own recipe, and then its experiments.
defaults:
  - /suite@suite: nss_paper
  - override /classifier: ${dataset}_small
  - override /detector: nss
  - override /purifier: paper_bm3d
  - override /regressor: ${dataset}
  - override /recovery: none
  - override /smoothing: none
  - _self_

job: advsieve.cli.experiments:nss_paper
classifier:
  training: {smoothing: 0}  # smoothed labels keep CW from reaching its confidence
nss_paper:
  limit: 1000  # test images
  epochs: null  # for the substitute and the comparison defences; null is the classifier's
  hardening: {steps: 7, travel: 2.5}  # of the adversarially trained defences
  white_steps: [7, 20, 40, 100, 1000]  # beyond 100, only on the images that 100 steps fail on
  sweep_scales: [0.25, 0.5, 1, 1.69]  # of eps; the last is 0.5 on MNIST
  sweep_steps: [7, 40, 100]
