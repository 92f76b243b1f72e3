"""The two steps of `backbone_check`. Each runs in its own environment, so imports are local."""

import sys

import numpy as np

CASES = [(name, size) for name in ("dinov2-small", "mobilenet", "resnet18") for size in (224, 112)]


def write_features(path: str) -> None:
    from matplotlib import cbook

    from tfsgen.inference.loading import open_model
    from tfsgen.layers.ops import to_unit_range
    from tfsgen.preprocessing.preparation import preprocess_images
    from tfsgen.serialization.backbones import prepare_pretrained_classifier

    photo, arrays = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), {}
    for name, size in CASES:
        stored = open_model(prepare_pretrained_classifier(name, size).path)
        arrays[f"{size}"] = pixels = preprocess_images([photo], stored.config.image)
        arrays[f"{name} {size}"] = stored.get_keras_model().embedding.backbone(
            to_unit_range(pixels)
        )
    np.savez(path, **arrays)


def compare_features(path: str) -> None:
    import timm
    import torch
    from transformers import AutoModel

    stored = {name: torch.as_tensor(array) for name, array in np.load(path).items()}
    dinov2 = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    mobilenet = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True).eval()
    networks = {
        "mobilenet": lambda x: mobilenet.forward_features(x).mean((2, 3)),
        "dinov2-small": lambda x: dinov2(x).pooler_output,
        "resnet18": timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(),
    }
    mean, stddev = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    for name, size in CASES:
        with torch.no_grad():
            expected = networks[name](
                ((stored[f"{size}"] / 255 - mean) / stddev).permute(0, 3, 1, 2)
            )
        error = (stored[f"{name} {size}"] - expected).norm() / expected.norm()
        print(f"{name} at {size} px: features differ by {error:.2%} of their norm")


if __name__ == "__main__":
    {"write": write_features, "compare": compare_features}[sys.argv[1]](sys.argv[2])
