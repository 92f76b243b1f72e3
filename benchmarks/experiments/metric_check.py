"""The two steps of `metric_check`. Each runs in its own environment, so imports are local."""

import sys

import numpy as np

IMAGE_COUNT, COMPARED_IMAGE_COUNT = 500, 8


def write_metrics(path: str, data_dir: str | None = None) -> None:
    from tfsgen.data.catalog import load_dataset
    from tfsgen.evaluation.generation import metrics
    from tfsgen.evaluation.generation.inception import Inception
    from tfsgen.preprocessing.preparation import preprocess_images
    from tfsgen.preprocessing.spec import ImageSpec

    dataset, rng = load_dataset("fc100", data_dir), np.random.default_rng(0)
    splits = dataset.split("validation"), dataset.split("test")
    image_sets = [
        split.images[rng.choice(split.rows, IMAGE_COUNT, replace=False)] for split in splits
    ]
    inception = Inception(107)
    (first, _), (second, score) = (inception.summarize(images, keep=False) for images in image_sets)
    large = preprocess_images(image_sets[0][:COMPARED_IMAGE_COUNT], ImageSpec(299, 3))
    np.savez(
        path,
        large=large,
        features=Inception(299).compute_features(large),
        first=first.rows,
        second=second.rows,
        logits=np.log(inception.compute_probabilities(second.rows)),
        fid=metrics.compute_frechet_distance(first, second),
        kid=metrics.compute_kernel_distance(first.rows, second.rows),
        inception_score=score,
    )


def compare_metrics(path: str) -> None:
    import timm
    import torch
    from torchmetrics.image.fid import FrechetInceptionDistance
    from torchmetrics.image.inception import InceptionScore
    from torchmetrics.image.kid import KernelInceptionDistance

    stored = {name: torch.as_tensor(array) for name, array in np.load(path).items()}
    network = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        expected = network(stored["large"].permute(0, 3, 1, 2) / 127.5 - 1)
    error = (stored["features"] - expected).norm() / expected.norm()
    print(f"Features differ from timm's by {error:.1e} of their norm")

    identity = torch.nn.Identity()
    identity.num_features = expected.shape[1]
    fid, kid = FrechetInceptionDistance(identity), KernelInceptionDistance(identity, 1, IMAGE_COUNT)
    for metric in (fid, kid):
        metric.update(stored["first"].double(), real=True)
        metric.update(stored["second"].double(), real=False)
    score = InceptionScore(identity, splits=1)
    score.update(stored["logits"])
    results = {"fid": fid.compute(), "kid": kid.compute()[0], "inception_score": score.compute()[0]}
    for name, value in results.items():
        print(f"{name}: ours {stored[name]:.7g}, torchmetrics {value:.7g}")


if __name__ == "__main__":
    {"write": write_metrics, "compare": compare_metrics}[sys.argv[1]](*sys.argv[2:])
