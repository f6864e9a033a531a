"""`ekiden serve`: Ray starts and restarts the processes. It carries neither tokens nor KV."""
