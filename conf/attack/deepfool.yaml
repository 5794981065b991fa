knows: classifier
method: deepfool
norm: l2
steps: 50
rivals: 9  # the likeliest wrong classes that it weighs
overshoot: 0.02
