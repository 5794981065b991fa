name: imagenet
classes: 1000
eps: 8/255
eps_l2: 1.0
defence: 1000
calibration: 1000
limit: 100
size: null  # null is the classifier's own
resize: null  # the short side before a centre crop, or stretch; null is the classifier's own
interpolation: null  # such as bicubic; null is the classifier's own, or else bilinear
labelled: true  # false lets the classifier's predictions stand in
pretrained: timm/resnet50.tv_in1k
