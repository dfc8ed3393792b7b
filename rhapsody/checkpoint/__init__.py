"""A task's saved states: the rank's side, the node's daemon, and the stored format."""
