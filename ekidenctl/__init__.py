"""The `ekiden` command, and the Ray pools behind it."""
