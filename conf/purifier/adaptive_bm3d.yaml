_target_: advsieve.purifiers.AdaptiveBm3d
plan: ${oc.select:regressor,null}  # null follows the images' size
pairs: ${oc.select:dataset.pairs,4000}  # PGD images for the λ search
eps_scales: [0.5, 1.0]  # their budgets, as multiples of eps
attack_steps: 10
grid: null  # the λ levels of each channel; null is 4 in proportion to eps
gains: null  # factors to try on the predicted λ; null is 0.33 before a recovery classifier, else 1 to 4
profile: standard
backend: auto  # auto, numba, triton, torch or package
