"""What people see: progress bars, summaries, tables, plots and warnings."""
