# Random targets show whether the recovery classifier merely reads the label off the attack.
defaults:
  - /attack@attacks.fgsm: fgsm
  - /attack@attacks.pgd: pgd
  - /attack@attacks.pgd_targeted: pgd_targeted
