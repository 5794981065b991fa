_target_: advsieve.detectors.LidDetector
