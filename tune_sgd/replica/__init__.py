"""One rank's work: its operator, data and state. Needs torch, never Ray."""

#: Workers go by name, so that the process which starts them need not import torch.
PYTORCH_WORKER = "tune_sgd.replica.pytorch:PyTorchWorker"
STEPWISE_WORKER = "tune_sgd.replica.stepwise:StepwiseWorker"
