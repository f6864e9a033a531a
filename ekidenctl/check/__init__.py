"""`ekiden check`: the kernels and the hardware profile of this host's chips."""
