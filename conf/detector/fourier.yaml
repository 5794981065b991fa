name: fourier
chroma: false  # true takes the spectra of luminance and chroma, where its paper has red, green and blue
