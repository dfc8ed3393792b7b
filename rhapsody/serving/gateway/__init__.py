"""A node's gateway: it takes the calls of that node's callers, and routes them to replicas on any node."""
