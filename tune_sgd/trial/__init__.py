"""Trials: the Trainable, its resource request, and what Tune needs to drive it right."""
