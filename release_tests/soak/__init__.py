"""The parts of soak_sweeps.py."""
