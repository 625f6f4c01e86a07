"""The adapters for the private API of torch."""
