"""What people see: progress and the summary."""
