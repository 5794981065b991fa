# Both papers' attacks.
defaults:
  - nss_paper
  - shuffle_paper
