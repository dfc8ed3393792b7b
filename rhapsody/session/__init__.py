"""The script's side of a run."""
