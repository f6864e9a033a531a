"""Replaces the worker pods of a RayCluster after its template has changed, one slice at a time."""
