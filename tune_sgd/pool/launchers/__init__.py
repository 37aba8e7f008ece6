"""Launchers start a pool's replicas: as Ray actors, or in this process."""
