"""Values in memory, by key, sharded over the nodes."""
