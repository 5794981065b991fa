defaults:
  - common
  - _self_
  - dataset: photos
  - detector: null  # the guard's own, or shuffle where there is no guard
  - purifier: null  # the guard's own
  - suite: quick
  - attack: pgd  # what a detector that has to be fitted learns from
  - trainer: default
  - logger: wandb
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

job: advsieve.cli.evaluate:run
output_dir: outputs/evaluate/${dataset.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
eps: null  # the L∞ budget; null is the one that the guard was fitted for, or else the data set's
guard: null  # null is the data set's latest
limit: ${dataset.limit}  # source images; null is all
