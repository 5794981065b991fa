# The NSS paper's: a CNN learns the mildest λ that repairs each image.
_target_: advsieve.purifiers.PaperBm3d
plan: ${oc.select:regressor,null}
pairs: ${oc.select:dataset.pairs,10000}  # PGD images for the λ search
eps_scales: [0.25, 0.5, 0.75, 1.0, 1.25]  # their budgets, as multiples of eps
grid: [0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1]  # the λ levels of each channel
profile: standard
backend: auto
