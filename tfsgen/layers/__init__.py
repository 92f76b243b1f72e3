"""Layers, tensor functions and optimizers that the backbones and the methods share."""
