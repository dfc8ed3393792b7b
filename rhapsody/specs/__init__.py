"""What users write: tasks and services, checked once."""
