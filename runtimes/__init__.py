"""How work starts. Each runtime is loaded by name, in the agent of the node where its first rank runs."""
