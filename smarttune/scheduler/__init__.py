"""When things run: the compile and timing queues, deadlines, the vote on outputs, and the finals."""
