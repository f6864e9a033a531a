"""`runner: timed`: workers with no weights, chips or KV bytes, whose steps take the time that they would."""
