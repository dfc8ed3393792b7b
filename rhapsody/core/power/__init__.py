"""The account of watts and joules, and the budget."""
