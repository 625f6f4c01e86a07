"""What outlives a search: studies, and what was learned about each kernel."""
