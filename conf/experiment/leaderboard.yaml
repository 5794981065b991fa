# @package _global_
# Every detector on the same images and attacks. Add yours as +detector@leaderboard.detectors.NAME=NAME,
# and purifiers as +purifier@leaderboard.purifiers.NAME=NAME.
defaults:
  - /detector@leaderboard.detectors.fused: fused
  - /detector@leaderboard.detectors.shuffle: shuffle
  - /detector@leaderboard.detectors.nss: nss
  - /detector@leaderboard.detectors.squeezing: squeezing
  - /detector@leaderboard.detectors.lid: lid
  - /detector@leaderboard.detectors.magnet: magnet
  - /detector@leaderboard.detectors.fourier: fourier
  - /detector@leaderboard.detectors.fourier_chroma: fourier
  - override /suite: broad
  - _self_

job: advsieve.cli.experiments:leaderboard
leaderboard:
  detectors:
    fourier_chroma: {chroma: true}
  audited: 100  # test images
  matched: [nss, lid, fourier]  # also fitted on each attack itself, as published figures often are
  effort:
    attacks: [joint, pgd, selective, orthogonal]
    steps: 60
    study: 0
