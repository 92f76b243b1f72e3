"""Evaluation on all of a user's own classes at once."""
