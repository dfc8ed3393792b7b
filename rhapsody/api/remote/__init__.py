"""The API from another process: `rh.connect`, and the way to a run that it shares with `rhapsody mcp`."""
