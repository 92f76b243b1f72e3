"""Measurements of accuracy and sample quality, and checks against other libraries."""
