"""Forming a group of ranks, and the collectives between them."""
