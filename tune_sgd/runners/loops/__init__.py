"""What runners share whose loop is not ours: a user's function, or a framework's trainer."""
