"""The engine that prefill and decode workers share."""
