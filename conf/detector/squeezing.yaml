_target_: advsieve.detectors.FeatureSqueezing
bits: null  # null is 5 for colour, and 1 for a single channel
