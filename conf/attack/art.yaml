# Any attack of art.attacks.evasion. It is given the budget, and `options` as they are.
knows: classifier
method: art
name: AutoProjectedGradientDescent
norm: linf
options: {}
batched: false  # true is faster, for attacks that depend on neither the batch nor chance
targeted: false
