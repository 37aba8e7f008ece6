"""Runners: one for each kind of trial. A replica holds one. They need torch, never Ray."""
