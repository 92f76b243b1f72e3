"""The public functions, and the model objects that they return.

Training, evaluation and export are imported where they are used: they need TensorFlow or SciPy,
and inference with a stored model needs neither.
"""
