"""strategy="fsdp": weights, gradients and optimizer state in shards, on torch's `fully_shard`."""
