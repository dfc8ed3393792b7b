"""Messages between processes: over Unix sockets inside a node, and through Ray between nodes."""
