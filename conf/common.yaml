data_dir: null  # null downloads the data set into the cache
seed: 0
eps: ${dataset.eps}  # the L∞ budget, on the [0, 1] scale
eps_l2: null  # null is the data set's L2 budget, scaled as eps is
false_alarm: null  # null is 0.02, or the paper's rule for detector=shuffle
classifier:
  name: ${oc.select:dataset.pretrained,null}  # a timm model, torchvision/NAME, Hugging Face's OWNER/NAME or module:factory
  _target_: null  # or a class or function by its dotted path; add its arguments as +classifier.KEY=VALUE
  weights: null
  mean: null  # such as [0.5,0.5,0.5], if your own network expects normalised images
  std: null

hydra:
  output_subdir: null  # .hydra/ is written once the output folder is known to be free
  run:
    dir: ${output_dir}
  sweep:
    dir: ${output_dir}
    subdir: ${hydra.job.num}
  help:
    template: |
      Give settings as KEY=VALUE. docs/configuration.md explains them.

      == Groups (GROUP=OPTION) ==
      $APP_CONFIG_GROUPS
      == Settings (such as trainer.devices=2) ==
      $CONFIG
