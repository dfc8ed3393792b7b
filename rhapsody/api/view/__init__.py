"""What the journal says of a directory's runs, in a form that stays quick with millions of tasks."""
