"""Turns commands and step results into step plans, pulls and outputs."""
