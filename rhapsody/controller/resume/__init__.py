"""Which tasks of this run an earlier one has finished. docs/resume.md gives the rules."""
