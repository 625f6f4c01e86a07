"""The drop-in for `triton.autotune`: the decorator, `install`, and what they share."""
