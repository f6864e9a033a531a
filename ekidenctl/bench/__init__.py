"""`ekiden bench`: a workload, replayed against any OpenAI-style server."""
