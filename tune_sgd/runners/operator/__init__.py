"""The runner behind `PyTorchTrainer` and `PyTorchTrainable`: creators and a `TrainingOperator`."""
