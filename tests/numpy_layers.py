"""Reference implementations of layers in NumPy, on one [height, width, channels] image."""

import numpy as np


def conv(image, kernel):
    size = len(kernel)
    padded = np.pad(image, [(size // 2,) * 2] * 2 + [(0, 0)])
    output = np.zeros((*image.shape[:2], kernel.shape[-1]))
    for row, column in np.ndindex(image.shape[:2]):
        output[row, column] = np.tensordot(
            padded[row : row + size, column : column + size], kernel, 3
        )
    return output


def max_pool(image):
    starts = range(0, len(image), 2)
    return np.array([[image[i : i + 2, j : j + 2].max((0, 1)) for j in starts] for i in starts])


def batch_norm(x, weights, prefix):
    gamma, beta, mean, variance = (
        weights[f"{prefix}/{n}"] for n in ("gamma", "beta", "mean", "variance")
    )
    return gamma * (x - mean) / np.sqrt(variance + 1e-5) + beta


def dense(x, weights, prefix):
    return x @ weights[f"{prefix}/kernel"] + weights.get(f"{prefix}/bias", 0)


def relu(x):
    return np.maximum(x, 0)


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)
