knows: classifier
method: transfer
norm: linf
steps: 20
network: null  # as classifier.name; null trains a small substitute on the classifier's labels
weights: null
