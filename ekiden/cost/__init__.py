"""What a step and a transfer take, in seconds. Every decision asks this one model."""
