"""Runs step plans on JAX devices, and owns the KV pool."""
