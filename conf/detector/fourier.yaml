_target_: advsieve.detectors.FourierDetector
chroma: false  # true takes the spectra of luminance and chroma, where its paper has red, green and blue
