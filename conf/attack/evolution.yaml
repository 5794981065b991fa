knows: classifier
method: evolution
norm: linf
population: 40
generations: 10000
mutation: 1/255
patience: 30  # generations without a gain before it gives up
targeted: false
