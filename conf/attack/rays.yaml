# It asks for labels alone.
knows: classifier
method: rays
norm: linf
queries: 1000
