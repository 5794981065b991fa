defaults:
  - /attack@attacks.fgsm: fgsm
  - /attack@attacks.pgd: pgd
  - /attack@attacks.pgd_l2_targeted: pgd_l2_targeted
