# PGD on the whole picture, through the guard's preprocessing, and then saved.
knows: classifier
norm: linf
steps: 20
upload:
  format: JPEG  # or WEBP or PNG
  quality: 75
  scale: 1.5  # the picture's size, as a multiple of what the preprocessing resizes it to
  survive: false  # true lets the attacker see the saved file at each step
