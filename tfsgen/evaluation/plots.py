"""The classifier report's plots, as PNG bytes."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure


def _encode_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def plot_confusion(fractions: np.ndarray, names: Sequence[str]) -> bytes:
    """Plots float [true class, predicted class] fractions."""
    figure = Figure((7.5, 6.5), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    figure.colorbar(axes.imshow(100 * fractions, cmap="Blues"), label="% of the class's queries")
    labels = [name[-28:] for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=8, parse_math=False)
    axes.set_yticks(range(len(names)), labels, fontsize=8, parse_math=False)
    return _encode_png(figure)


def plot_calibration(bins: Sequence[Mapping[str, float]]) -> bytes:
    """Plots a reliability diagram."""
    confidence, accuracy, fraction = (
        np.array([row[key] for row in bins]) for key in ("confidence", "accuracy", "share")
    )
    figure = Figure((5.5, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="confidence, %", ylabel="%", xlim=(0, 101), ylim=(0, 101))
    axes.bar(confidence, 100 * fraction, 4, color="#d0d7de", label="% of queries")
    axes.plot([0, 100], [0, 100], ":", color="grey", label="perfect calibration")
    axes.plot(confidence, accuracy, "o-", label="accuracy")
    axes.legend(loc="upper left")
    return _encode_png(figure)


def plot_weight_samples(samples: Mapping[str, np.ndarray]) -> bytes:
    """Plots each [group, sample, value] array on its first two principal components."""
    figure = Figure((11, 6.5), layout="constrained")
    for index, (title, groups) in enumerate(samples.items(), 1):
        points = groups.reshape(-1, groups.shape[-1])
        points = points - points.mean(axis=0)
        # From the Gram matrix: there are far fewer points than weights.
        variances, directions = np.linalg.eigh(points @ points.T)
        projected = directions[:, :-3:-1] * np.sqrt(np.maximum(variances[:-3:-1], 0))
        axes = figure.add_subplot(2, 3, index, title=title, xticks=[], yticks=[])
        for group in projected.reshape(len(groups), -1, 2):
            axes.scatter(group[:, 0], group[:, 1], s=8, alpha=0.7)
    return _encode_png(figure)
