"""When things run: the scheduler, deadlines, output checks, finals and killable workers."""
