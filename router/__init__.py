"""The HTTP front end, and the policy that places requests on workers."""
