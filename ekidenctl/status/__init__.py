"""`ekiden status`: what a router says of the cluster."""
