"""The server's side of a live run: what it submits, starts and asks of the controller."""
