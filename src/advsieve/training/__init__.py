"""LightningModules and their data, which also work in a Trainer of your own."""
