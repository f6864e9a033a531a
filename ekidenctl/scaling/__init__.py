"""How many workers each pool should have, and the steps that get there. Decisions only."""
