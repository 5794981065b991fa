# FGSM and PGD in both norms, untargeted and targeted.
defaults:
  - /attack@attacks.fgsm: fgsm
  - /attack@attacks.fgsm_targeted: fgsm_targeted
  - /attack@attacks.fgsm_l2: fgsm_l2
  - /attack@attacks.fgsm_l2_targeted: fgsm_l2_targeted
  - /attack@attacks.pgd: pgd
  - /attack@attacks.pgd_targeted: pgd_targeted
  - /attack@attacks.pgd_l2: pgd_l2
  - /attack@attacks.pgd_l2_targeted: pgd_l2_targeted
