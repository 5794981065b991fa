_target_: advsieve.detectors.MagNet
steps: 1000  # of training its autoencoder
temperatures: [10, 40]  # [] leaves the reconstruction errors alone to decide
