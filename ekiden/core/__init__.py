"""The plain data and the protocols that every other package speaks."""
