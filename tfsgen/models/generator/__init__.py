"""The base classes of few-shot generators."""
