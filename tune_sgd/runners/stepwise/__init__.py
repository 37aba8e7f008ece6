"""The runner behind `DistributedSGD`: a module whose call gives its loss, one step at a time."""
