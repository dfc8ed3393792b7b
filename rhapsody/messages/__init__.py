"""What the parts of a run say to each other: the core's events and commands, and the journal's records."""
