knows: classifier
norm: linf
steps: 40
travel: 2.5  # the steps add up to this many budgets
random_start: true
targeted: false
