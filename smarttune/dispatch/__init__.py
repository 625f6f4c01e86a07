"""From a launch's key to its config: memory, exports, the store, a guess or a search."""
