"""Planning a run, the training loop, hardware selection and progress reporting."""
