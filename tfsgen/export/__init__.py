"""Writes a model as SavedModel, ONNX or TFLite, and verifies each result against Keras."""
