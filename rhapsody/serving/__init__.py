"""Calls to services: from a handle, through the node's gateway, to a replica. None passes through the core."""
