# What `advsieve audit` runs: each image's smallest attack, then attackers who know more and more.
defaults:
  - /attack@attacks.transfer: transfer
  - /attack@attacks.pgd: pgd
  - _self_

attacks:
  smallest:
    knows: guard
    method: smallest
    reach: 2  # a guard is attacked at up to this many times eps
  pgd:
    steps: 20
  queries:
    knows: queries
    effort:
      attacks: [square]
      queries: 1000
  own_guard:
    knows: recipe
    effort:
      attacks: [joint, pgd]
  adaptive:
    knows: guard
    effort: {}
