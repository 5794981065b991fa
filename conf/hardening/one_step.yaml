# @package classifier.hardening
steps: 1  # from a noisy start; more are PGD's
travel: 2.5  # the length of PGD's steps together, in budgets
eps_scale: 1.0
average: 0.05  # the last share of the run, over which the weights are averaged
