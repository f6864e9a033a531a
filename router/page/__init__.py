"""The status page: one document, which loads nothing else."""
