name: wandb
mode: ${oc.env:WANDB_MODE,offline}  # online uploads the run
project: advsieve
entity: null
