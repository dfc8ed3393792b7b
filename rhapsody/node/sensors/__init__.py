"""Reading what a node draws."""
