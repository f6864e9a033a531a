"""The loop that drives a scheduler and a runner, and the gRPC service around it."""
