name: tiny_imagenet
classes: 200
eps: 8/255
eps_l2: 1.0
defence: 2000
calibration: 500
limit: 1000
pairs: 1500
resize: stretch  # how scan brings a picture of another size to this one
