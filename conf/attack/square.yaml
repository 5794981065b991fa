knows: classifier
method: square
norm: linf
queries: 2000
targeted: false
