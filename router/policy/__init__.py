"""Where a request runs, and what happens to it next. Events in, commands out."""
