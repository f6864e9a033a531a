"""`ekiden simulate`: the production router policy, scheduler and cache, under a virtual clock."""
