knows: classifier
method: cw
norm: l2
steps: 100
confidence: 0
targeted: false
