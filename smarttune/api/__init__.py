"""The entry points: `optimize`, the decorator, `install`, `choose` and replay."""
