"""A head on several processes: DDP's exchange, and sharding."""
