# Detection and false-alarm rates on CIFAR-10 at 8/256 and L2 0.5, from the detectors_review project.
# Its Square has a budget of 32/256.
nss:
  fgsm: [0.876, 0.066]
  pgd: [0.571, 0.066]
  pgd_l2: [0.137, 0.066]
  deepfool: [0.502, 0.066]
  square_32: [0.015, 0.066]
squeezing:
  fgsm: [0.293, 0.051]
  pgd: [0.082, 0.051]
  pgd_l2: [0.454, 0.051]
  deepfool: [0.392, 0.051]
  square_32: [0.178, 0.051]
lid:
  fgsm: [0.53, 0.038]
  pgd: [0.944, 0.018]
  pgd_l2: [0.78, 0.177]
  deepfool: [0.636, 0.061]
  square_32: [0.858, 0.047]
magnet:
  fgsm: [0.007, 0.008]
  pgd: [0.006, 0.008]
  pgd_l2: [0.007, 0.008]
  deepfool: [0.573, 0.008]
  square_32: [0.94, 0.008]
