"""Steering and watching a run from outside: REST, its Python client, MCP, the dashboard and the report."""
