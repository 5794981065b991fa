defaults:
  - finetune
