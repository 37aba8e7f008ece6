"""The check: short rehearsals of the user's own code, compared with each other."""
