"""DAM: a metric whose weights are generated for each task from its cross-class pairs."""
