# @package _global_
# The ShuffleDetect paper's experiments.
defaults:
  - override /suite: shuffle_paper

job: advsieve.cli.experiments:shuffle_paper
shuffle_paper:
  # These names, or any timm model. One whose weights cannot be had is left out.
  networks: [vgg16, vgg19, resnet50, resnet101, resnet152, densenet121, densenet169, densenet201, mobilenet, mnasnet]
  shuffles: 100
  class_pairs: false  # true takes its ten ancestor and target classes from dataset=imagenet
  rounded: true  # also judge each attack once it is rounded to 8 bits
  patches: [16, 32, 56, 112]
