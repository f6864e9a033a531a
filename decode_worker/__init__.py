"""The decode role: keeps streams running, and takes on prefill beside them."""
