defaults:
  - /attack@attacks.fgsm: fgsm
  - /attack@attacks.pgd: pgd
  - /attack@attacks.pgd_l2_targeted: pgd_l2_targeted
  - /attack@attacks.upload: upload
  - /attack@attacks.patch: patch
  - _self_

attacks:
  adaptive:  # cheap, so that the flattering figures never stand alone
    knows: guard
    norm: linf
    effort:
      attacks: [joint, pgd, bpda]
      steps: 20
      study: 0
