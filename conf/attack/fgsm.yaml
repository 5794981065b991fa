knows: classifier
norm: linf
steps: 1
travel: 1
random_start: false
targeted: false
