_target_: advsieve.detectors.ShuffleDetect
shuffles: 100
grid: 4
ratio: 0.51
fixed: false  # true uses the same permutations for every image, and paper uses its Table A3
turn: false  # true also turns and mirrors each patch
error_rate: 0  # above 0, voting stops once the verdict is this unlikely to change
screened: true  # clear votes are taken in bfloat16 where that is faster, and close ones in float32
