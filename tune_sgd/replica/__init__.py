"""Module paths that the first release left in Tune's pickles. They must keep importing."""
