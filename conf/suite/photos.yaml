# Strong and faint attacks on photos, untargeted and towards a random class.
defaults:
  - /attack@attacks.fgsm_faint: fgsm
  - /attack@attacks.fgsm_faint_targeted: fgsm_targeted
  - /attack@attacks.pgd_faint: pgd
  - /attack@attacks.pgd_faint_targeted: pgd_targeted
  - /attack@attacks.pgd: pgd
  - /attack@attacks.pgd_targeted: pgd_targeted
  - /attack@attacks.pgd_l2: pgd_l2
  - /attack@attacks.pgd_l2_targeted: pgd_l2_targeted
  - /attack@attacks.cw: cw
  - /attack@attacks.cw_targeted: cw_targeted
  - /attack@attacks.deepfool: deepfool
  - _self_

steps: 40  # of each PGD
cw_steps: 100
attacks:
  fgsm_faint: {eps: 2/255}
  fgsm_faint_targeted: {eps: 2/255}
  pgd_faint: {eps: 1/255, steps: "${suite.steps}"}
  pgd_faint_targeted: {eps: 1/255, steps: "${suite.steps}"}
  pgd: {steps: "${suite.steps}"}
  pgd_targeted: {steps: "${suite.steps}"}
  pgd_l2: {steps: "${suite.steps}"}
  pgd_l2_targeted: {steps: "${suite.steps}"}
  cw: {eps: 3, steps: "${suite.cw_steps}"}
  cw_targeted: {eps: 3, steps: "${suite.cw_steps}"}
  deepfool: {eps: 3}
