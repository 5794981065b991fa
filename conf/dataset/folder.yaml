# Your own pictures in data_dir: a folder of class folders, or of unlabelled pictures.
name: folder
eps: 8/255
eps_l2: 1.0
defence: 2500
calibration: 2000
limit: 200
size: null  # 224 or [height,width]; null is the classifier's own, or else the pictures'
resize: null  # the short side before a centre crop, or stretch; null is the classifier's own
interpolation: null  # such as bicubic; null is the classifier's own, or else bilinear
channels: null  # 1 or 3; null is found in the same way
class_names: []  # all the classes, in the classifier's order; [] is the folders' order that it agrees with
labelled: true  # false lets the classifier's predictions stand in for the folders
