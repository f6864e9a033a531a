"""The hot operations: one signature each, with an XLA form and a TPU kernel."""
