name: photos
classes: 1000
eps: 8/255
eps_l2: 1.0
defence: 36
calibration: 60
limit: 8
pretrained: timm/resnet50.tv_in1k
size: null  # null is the classifier's own
resize: null  # the short side before a centre crop, or stretch; null is the classifier's own
interpolation: null  # such as bicubic; null is the classifier's own, or else bilinear
