"""Converts images to a model's input: decoding, bit depth, resizing and stroke extraction."""
