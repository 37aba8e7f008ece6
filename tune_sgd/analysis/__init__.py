"""Studying a sweep from its folder: frames, plots and a report. Needs neither Ray nor torch."""
