"""The process that feeds the core, writes the journal and commands the agents."""
