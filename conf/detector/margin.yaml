_target_: advsieve.detectors.MarginDetector
