"""One JAX runtime on several hosts, and workers that span them."""
