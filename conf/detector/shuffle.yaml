name: shuffle
shuffles: 100
grid: 4
ratio: 0.51
fixed: false  # true uses the same permutations for every image
