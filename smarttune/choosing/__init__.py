"""`smarttune.choose`: one search over several implementations of an operation, from any compiler."""
