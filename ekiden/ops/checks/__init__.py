"""Each op on random numbers, against another form of it."""
