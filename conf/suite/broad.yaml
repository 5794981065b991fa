# Strong and faint attacks of six families, for small images.
defaults:
  - /attack@attacks.fgsm: fgsm
  - /attack@attacks.pgd: pgd
  - /attack@attacks.pgd_faint: pgd
  - /attack@attacks.pgd_l2: pgd_l2
  - /attack@attacks.cw: cw
  - /attack@attacks.deepfool: deepfool
  - /attack@attacks.square: square
  - _self_

attacks:
  pgd_faint:
    eps: 2/255
