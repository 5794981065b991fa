# The NSS paper's attacks, all within the L∞ budget.
cw_steps: 100
attacks:
  fgsm_eps: {knows: classifier, norm: linf, steps: 1, travel: 1, random_start: false}
  pgd_7: {knows: classifier, norm: linf, steps: 7}
  pgd_20: {knows: classifier, norm: linf, steps: 20}
  pgd_40: {knows: classifier, norm: linf, steps: 40}
  pgd_100: {knows: classifier, norm: linf, steps: 100}
  cw_20: &cw {knows: classifier, method: cw, norm: linf, confidence: 20, steps: "${suite.cw_steps}"}
  cw_50: {<<: *cw, confidence: 50}
