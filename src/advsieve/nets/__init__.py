"""Classifiers and λ regressors. Each keeps the arguments that rebuild it in `config`."""
