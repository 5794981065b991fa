# The full audit in both norms, beside attackers who know only the classifier.
defaults:
  - /attack@attacks.fgsm: fgsm
  - /attack@attacks.pgd: pgd
  - _self_

attacks:
  adaptive:
    knows: guard
    norm: linf
    effort:
      attacks: [scout, joint, pgd, companion, bpda, selective, orthogonal, features, rivals, restarts, exact, grey, noise, transfer, square]
      steps: 60  # of each gradient attack
      rivals: 9  # wrong classes to aim at
      queries: 2000  # of Square
      study: null  # images for the curves and their checks; null chooses by image size
  adaptive_l2:
    knows: guard
    norm: l2
    effort: ${suite.attacks.adaptive.effort}
