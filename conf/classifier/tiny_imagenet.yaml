# It has seen ImageNet, which Tiny-ImageNet is cut from. tiny_imagenet_small learns from scratch.
name: timm/resnet18.tv_in1k
zoom: 1.75
finetune: true
training:
  epochs: 1
  batch_size: 64
  rate: 0.002
  one_cycle: true
  weight_decay: 1.0e-4
  shift: 4
  flip: true
