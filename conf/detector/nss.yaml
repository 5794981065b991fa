_target_: advsieve.detectors.NssDetector
kernel: sigmoid  # or rbf
