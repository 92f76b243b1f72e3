"""Sorts `query/` by `support/` with timm or transformers, and scikit-learn.

It is as their documentation shows it, with a DataLoader's workers, and in bfloat16
where the CPU has it.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torchvision.datasets import ImageFolder

DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
TIMM_NAMES = {"mobilenet": "mobilenetv3_large_100.ra_in1k", "resnet18": "resnet18.a1_in1k"}


def load_network(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the preprocessing function and the embedding function."""
    if name in TIMM_NAMES:
        import timm

        model = timm.create_model(TIMM_NAMES[name], pretrained=True, num_classes=0).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return prepare, model.to(DTYPE, memory_format=torch.channels_last)
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    model = AutoModel.from_pretrained("facebook/dinov2-small", dtype=DTYPE).eval()
    return (
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
        lambda batch: model(batch).pooler_output,
    )


@torch.inference_mode()
def main() -> None:
    prepare, embed = load_network(sys.argv[1])
    support, query = (ImageFolder(directory, prepare) for directory in ("support", "query"))
    support_features, query_features = (
        torch.cat(
            [
                embed(batch.to(DTYPE)).float()
                for batch, _ in torch.utils.data.DataLoader(
                    images, 16, num_workers=2, multiprocessing_context="fork"
                )
            ]
        )
        for images in (support, query)
    )
    labels = (
        LogisticRegression(max_iter=1000)
        .fit(support_features, support.targets)
        .predict(query_features)
    )
    pairs = zip(query.samples, labels, strict=True)
    print(json.dumps([{"file": file, "label": support.classes[x]} for (file, _), x in pairs]))


if __name__ == "__main__":
    main()
