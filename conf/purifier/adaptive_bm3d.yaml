pairs: ${oc.select:dataset.pairs,10000}  # PGD images for the λ search
eps_scales: [0.25, 0.5, 0.75, 1.0, 1.25]  # their budgets, as multiples of eps
attack_steps: 10
grid: [0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1]
profile: standard
backend: auto  # auto, numba, torch or package
