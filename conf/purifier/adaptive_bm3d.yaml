_target_: advsieve.purifiers.AdaptiveBm3d
plan: ${oc.select:regressor,null}
pairs: ${oc.select:dataset.pairs,null}  # images for the λ search; null chooses by image size
eps_scales: [0.125, 0.25, 0.5, 1.0]  # the budgets of their attacks, as multiples of eps
grid: null  # the luminance's λ levels; null chooses by eps and image size
noise: null  # levels of noise to add before BM3D; null is [0.05,0.1,0.16] for photos, and none for small images
profile: standard
backend: auto  # auto, numba, triton, torch or package
