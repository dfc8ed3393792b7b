"""What runs on every node: the keeper, the agent and, when needed, Ray and the gateway."""
