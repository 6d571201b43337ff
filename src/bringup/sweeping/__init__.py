"""Many models on many backends: the tasks, where they run, and the matrix of their results."""
