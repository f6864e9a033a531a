"""The HTTP routes and their request and reply formats."""
