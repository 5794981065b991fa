defaults:
  - common
  - _self_
  - dataset: mnist5k
  - hardening: null
  - optional classifier: ${dataset}
  - hardening@companion.hardening: null
  - classifier@companion: null
  - regressor: default
  - optional recovery: ${dataset}
  - optional smoothing: ${dataset}
  - purifier: adaptive_bm3d
  - detector: fused
  - attack: pgd  # what a detector learns from, unless it makes its own attacks
  - trainer: default
  - logger: wandb
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

job: advsieve.cli.train:run
output_dir: outputs/train/${dataset.name}/${now:%Y-%m-%d_%H-%M-%S_%f}
overwrite: false  # true lets other settings into an output_dir that holds a guard
