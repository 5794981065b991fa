name: mnist
classes: 10
eps: 76/255
eps_l2: 2.0
defence: 2500
calibration: 2000
limit: null
resize: stretch  # how scan brings a picture of another size to this one
