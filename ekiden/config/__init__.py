"""The config file: its keys, and reading it."""
