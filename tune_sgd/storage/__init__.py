"""What an experiment keeps in its folder: formats, writers and readers. No Ray, no torch."""
