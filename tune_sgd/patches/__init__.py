"""All use of the private names of Ray, Tune and Ray Data."""
