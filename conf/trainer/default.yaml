# Any other key of Lightning's Trainer can be added, as in +trainer.gradient_clip_val=1.
accelerator: auto  # cuda if there is one, else cpu
devices: 1
num_nodes: 1
precision: auto  # for training classifiers: bf16-mixed where the hardware has it
progress: true
