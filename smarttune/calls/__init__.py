"""The calls that can be tuned, with a module for each kind."""
