"""Runs a training function of the user's, `train(config, trial)`."""
