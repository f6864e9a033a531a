"""Moves KV pages between workers: one pull, over any of several transports."""
