"""The controller alone knows which step is whole and where its parts are, and it alone commits."""
