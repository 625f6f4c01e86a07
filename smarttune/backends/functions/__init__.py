"""The backend for other compilers: a function that compiles a config, and one that loads the result."""
