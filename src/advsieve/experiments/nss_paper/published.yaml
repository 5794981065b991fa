# The NSS paper's accuracies by data set and defence, in the order of `attacks` or, for `white`, of `steps`.
attacks: [fgsm_eps, pgd_7, pgd_20, pgd_40, pgd_100, cw_20, cw_50]
steps: [7 steps, 20 steps, 40 steps, 100 steps, 1000 steps]
black:
  mnist:
    Madry: [0.968, null, null, 0.96, 0.957, 0.964, 0.97]
    thermometer: [null, null, null, 0.411]
    ME-Net: [0.932, null, null, 0.928, 0.922, 0.988, 0.987]
    nss + bm3d: [0.976, 0.994, 0.994, 0.994, 0.994, 0.992, 0.989]
  cifar10:
    Madry: [0.67, 0.642, null, null, null, 0.787]
    thermometer: [null, 0.777]
    ME-Net: [0.922, 0.918, 0.918, 0.913, null, 0.936, 0.936]
    nss + bm3d: [0.957, 0.983, 0.982, 0.982, 0.979, 0.938, 0.928]
  tiny_imagenet:
    ME-Net: [0.671, 0.663, 0.6, 0.658, null, 0.676, 0.674]
    nss + bm3d: [0.677, 0.688, 0.691, 0.691, 0.689, 0.683, 0.672]
grey:
  mnist:
    ME-Net: [null, null, 0.962, 0.959, 0.953, 0.988, 0.987]
    nss + bm3d: [0.974, 0.994, 0.993, 0.993, 0.993, 0.991, 0.985]
  cifar10:
    ME-Net: [0.851, 0.849, 0.84, 0.829, null, 0.84, 0.771]
    nss + bm3d: [0.884, 0.95, 0.948, 0.948, 0.945, 0.837, 0.758]
  tiny_imagenet:
    ME-Net: [0.665, 0.64, 0.626, 0.592, null, 0.583, 0.582]
    nss + bm3d: [0.677, 0.69, 0.689, 0.689, 0.685, 0.612, 0.601]
white:
  mnist:
    Madry: [null, null, 0.932, 0.918, 0.916]
    ME-Net, hardened: [null, null, 0.94, 0.918, 0.91]
    nss + bm3d: [null, null, 0.953, 0.949, 0.947]
  cifar10:
    Madry: [0.5, 0.471, 0.47, 0.469, 0.468]
    ME-Net, hardened: [0.741, 0.616, 0.574, 0.559, 0.551]
    nss + bm3d: [0.712, 0.706, 0.703, 0.699, 0.696]
  tiny_imagenet:
    Madry: [0.233, 0.224, 0.224, 0.223, 0.221]
    ME-Net, hardened: [0.388, 0.306, 0.294, 0.29, 0.285]
    nss + bm3d: [0.36, 0.358, 0.357, 0.352, 0.348]
flagged:
  mnist: {clean: 0.019, fgsm: 1.0, pgd: 1.0, cw: 1.0}
  cifar10: {clean: 0.02, fgsm: 1.0, pgd: 1.0, cw: 1.0}
  tiny_imagenet: {clean: 0.023, fgsm: 1.0, pgd: 1.0, cw: 0.98}
# Shown beside any evaluation of that detector.
claims:
- detector: nss
  datasets: [mnist, mnist5k]
  rates:
  - [clean, accuracy, 0.994, section 4.1]
  - [clean, false_alarm_rate, 0.019, Table 5]
  - [fgsm, detection_rate, 1.0, 'Table 5, ε = 0.3']
  - [pgd, detection_rate, 1.0, 'Table 5, ε = 0.3']
  - [fgsm, defended_accuracy, 0.974, 'Table 3, ε = 0.3']
  - [pgd, defended_accuracy, 0.993, 'Table 3, ε = 0.3, 40 steps']
  - [adaptive, defended_accuracy, 0.947, 'Table 4, ε = 0.3, BPDA']
- detector: nss
  datasets: [cifar10]
  rates:
  - [clean, accuracy, 0.985, section 4.1]
  - [clean, false_alarm_rate, 0.02, Table 5]
  - [fgsm, detection_rate, 1.0, 'Table 5, ε = 0.03']
  - [pgd, detection_rate, 1.0, 'Table 5, ε = 0.03']
  - [fgsm, defended_accuracy, 0.884, 'Table 3, ε = 0.03']
  - [pgd, defended_accuracy, 0.948, 'Table 3, ε = 0.03, 40 steps']
  - [adaptive, defended_accuracy, 0.696, 'Table 4, ε = 0.03, BPDA']
- detector: nss
  datasets: [tiny_imagenet]
  rates:
  - [clean, accuracy, 0.692, section 4.1]
  - [clean, false_alarm_rate, 0.023, Table 5]
  - [fgsm, detection_rate, 1.0, 'Table 5, ε = 0.03']
  - [pgd, detection_rate, 1.0, 'Table 5, ε = 0.03']
  - [fgsm, defended_accuracy, 0.677, 'Table 3, ε = 0.03']
  - [pgd, defended_accuracy, 0.689, 'Table 3, ε = 0.03, 40 steps']
  - [adaptive, defended_accuracy, 0.348, 'Table 4, ε = 0.03, BPDA']
