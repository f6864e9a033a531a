"""`ekiden plan`: from a model, a workload, targets and a number of chips to a config."""
