"""Reading the user's data as one order of global batches, each cut among the ranks."""
