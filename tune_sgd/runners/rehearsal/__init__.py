"""A replica's side of the check: it prepares the process for a rehearsal, and takes notes."""
