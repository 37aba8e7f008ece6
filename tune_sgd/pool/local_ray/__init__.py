"""The Ray that tune_sgd starts when there is no cluster to join. docs/ray.rst describes it."""
