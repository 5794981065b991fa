name: imagenet
classes: 1000
eps: 8/255
eps_l2: 1.0
defence: 1000
calibration: 1000
limit: 100
size: null  # null is the classifier's own
pretrained: timm/resnet50.tv_in1k
