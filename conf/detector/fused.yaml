_target_: advsieve.detectors.FusedDetector
families: [fgsm, pgd, pgd_l2, cw, deepfool, square]  # the attacks that it learns from
parts: [margin, nss, noise, mirror, shift, zoom, calmer, calmer_colour, rougher]
lessons: null  # how many attacks to make; null chooses by image size
