accelerator: auto  # cuda if there is one, else cpu
devices: 1
num_nodes: 1
precision: auto  # for training classifiers: bf16-mixed where the hardware has it
progress: true
