name: mnist5k
classes: 10
eps: 76/255
eps_l2: 2.0
defence: 500
calibration: 1000
limit: null
part_of: mnist
pairs: 2000
resize: stretch  # how scan brings a picture of another size to this one
