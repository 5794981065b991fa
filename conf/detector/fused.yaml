_target_: advsieve.detectors.FusedDetector
# The attacks that it learns from.
families: [fgsm, pgd, pgd_l2, cw, deepfool, square, rays, upload, patch, sparse, smooth, brightness, colour, transfer]
parts: [margin, nss, noise, coarse_noise, calmer, calmer_mirror, wider, consensus]
lessons: null  # how many attacks to make; null chooses by image size
doubted: null  # the share of clean images that get every view; null chooses by image size
