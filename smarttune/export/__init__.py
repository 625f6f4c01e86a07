"""`smarttune export`: winners as JSON, as a table, or as a Python module."""
