"""`smarttune.sweep`: tuning a table of shapes ahead of time, on one GPU, several, or a cluster."""
