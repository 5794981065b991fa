# The ShuffleDetect paper's eight attacks at its settings, and unrounded as it has them.
# ART's PGD L1 moves one pixel, its CW L∞ loses its successes and its DeepFool depends on the batch, so those are ours.
steps: 100  # of each PGD, ART's default
cw_steps: 100
attacks:
  evolution: &evolution {knows: classifier, method: evolution, norm: linf, eps: 8/255, generations: 10000}
  evolution_targeted: {<<: *evolution, targeted: true}
  fgsm: &fgsm
    knows: classifier
    method: art
    name: FastGradientMethod
    norm: linf
    eps: 2/255
    rounded: false
    batched: true
  fgsm_targeted: {<<: *fgsm, targeted: true}
  bim: &bim {<<: *fgsm, name: BasicIterativeMethod, eps: 1/255, options: {eps_step: 0.01, max_iter: 1}}
  bim_targeted: {<<: *bim, targeted: true}
  pgd: &pgd
    <<: *fgsm
    name: ProjectedGradientDescent
    eps: 1/255
    options: {eps_step: 0.01, max_iter: "${suite.steps}"}
  pgd_targeted: {<<: *pgd, targeted: true}
  pgd_l2: &pgd_l2 {<<: *pgd, norm: l2, eps: 1, options: {eps_step: 0.1, max_iter: "${suite.steps}"}}
  pgd_l2_targeted: {<<: *pgd_l2, targeted: true}
  pgd_l1: &pgd_l1
    knows: classifier
    norm: l1
    eps: 30
    rounded: false
    random_start: false
    steps: ${suite.steps}
    stride: 4
  pgd_l1_targeted: {<<: *pgd_l1, targeted: true}
  cw: &cw {knows: classifier, method: cw, norm: linf, eps: 0.3, rounded: false, steps: "${suite.cw_steps}"}
  cw_targeted: {<<: *cw, targeted: true}
  deepfool: {knows: classifier, method: deepfool, norm: linf, eps: 1, rounded: false, steps: 100}
