"""Launchers start a pool's replicas: as Ray actors, as plain processes, or in this process."""
