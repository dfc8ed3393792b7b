"""The run's logic. It takes an event and the time, returns commands, and does no I/O."""
