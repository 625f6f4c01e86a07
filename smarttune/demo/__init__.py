"""`smarttune demo`: a matmul, and its landscape as recorded on an H200."""
