"""Search by budget, as a policy that starts no process and writes no file."""
