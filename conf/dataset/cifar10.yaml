name: cifar10
classes: 10
eps: 8/255
eps_l2: 0.5
defence: 2500
calibration: 1000
limit: null
