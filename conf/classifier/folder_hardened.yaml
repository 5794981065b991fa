defaults:
  - finetune
  - _self_

training:
  rate: 0.02  # at fine-tuning's rate the features change too little to become robust
