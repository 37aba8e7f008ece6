"""Helpers that every layer may use. None imports Ray."""
