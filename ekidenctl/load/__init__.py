"""Traces, workloads and the report, which `ekiden bench` and `ekiden simulate` share. No clock is read."""
