"""Checkpoints, and the models as plain functions over their weights."""
