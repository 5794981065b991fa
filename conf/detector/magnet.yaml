name: magnet
steps: 1000  # of training its autoencoder
