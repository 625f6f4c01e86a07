"""What "compile" and "time" mean: Triton, or a recorded landscape."""
