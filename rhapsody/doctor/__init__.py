"""`rhapsody doctor`: tries what a run needs, and names the fix for what fails. See docs/doctor.md."""
