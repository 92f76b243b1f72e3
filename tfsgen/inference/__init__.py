"""Opens any model, and adapts, predicts and generates with it."""
