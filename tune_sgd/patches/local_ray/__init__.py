"""The Ray that `init` starts when there is no cluster to join. docs/ray.rst describes it."""
