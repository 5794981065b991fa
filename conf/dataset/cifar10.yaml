name: cifar10
classes: 10
class_names: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
eps: 8/255
eps_l2: 0.5
defence: 2500
calibration: 1000
limit: null
resize: stretch  # how scan brings a picture of another size to this one
