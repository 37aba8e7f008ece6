"""From one rank's gradients to new weights on every rank. Needs torch, never Ray."""
