"""easyfsl as its documentation uses it, and the same network tuned by hand in PyTorch."""

import random
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from easyfsl import datasets, samplers, utils
from easyfsl.methods import PrototypicalNetworks
from torch import nn
from torchvision import transforms

from benchmarks.speed.worker import Timer, create_timer, serve_cases

# Its sampler passes an argument that torch's no longer takes.
torch.utils.data.Sampler.__init__ = lambda self, *_, **__: None
EPISODES_PER_CALL = 5


class ArrayDataset(torch.utils.data.Dataset):
    def __init__(self, name: str) -> None:
        self.images, self.to_tensor = np.load(f"{name}.npy"), transforms.ToTensor()

    def __len__(self) -> int:
        return self.images.shape[0] * self.images.shape[1]

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label, image_index = divmod(index, self.images.shape[1])
        return self.to_tensor(self.images[label, image_index]), label

    def get_labels(self) -> list[int]:
        return [index // self.images.shape[1] for index in range(len(self))]


def create_task_loader(images: Any, tasks: int, seed: int = 0) -> Any:
    random.seed(seed)
    sampler = samplers.TaskSampler(images, n_way=5, n_shot=1, n_query=15, n_tasks=tasks)
    return torch.utils.data.DataLoader(
        images, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn
    )


def create_protonet(seed: int = 0) -> PrototypicalNetworks:
    torch.manual_seed(seed)
    blocks = (
        (
            nn.Conv2d(width, 64, 3, padding=1, bias=False),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        for width in (3, 64, 64, 64)
    )
    return PrototypicalNetworks(
        nn.Sequential(*(x for block in blocks for x in block), nn.Flatten())
    )


def iter_documented_steps(
    model: PrototypicalNetworks, dataset: str, seed: int = 0
) -> Iterator[None]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for support, support_labels, query, labels, _ in create_task_loader(
        ArrayDataset(f"{dataset}-train"), 10**9, seed
    ):
        optimizer.zero_grad()
        model.process_support_set(support, support_labels)
        nn.functional.cross_entropy(model(query), labels).backward()
        yield optimizer.step()


def iter_tuned_steps(model: PrototypicalNetworks) -> Iterator[None]:
    """Resident data, one pass for all 80 images, channels-last, fused Adam, and any bfloat16."""
    network = model.backbone.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    images, labels = torch.from_numpy(np.load("fc100-train.npy")), torch.arange(75) // 15
    while True:
        classes = torch.randperm(len(images))[:5, None]
        pixels = images[classes, torch.rand(5, images.shape[1]).argsort()[:, :16]].flatten(0, 1)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            features = network(pixels.permute(0, 3, 1, 2) / 255).float().view(5, 16, -1)
        logits = -torch.cdist(features[:, 1:].flatten(0, 1), features[:, 0])
        nn.functional.cross_entropy(logits, labels).backward()
        yield optimizer.step()


def set_up_episodes(tuned: bool) -> Timer:
    steps = (
        iter_tuned_steps(create_protonet())
        if tuned
        else iter_documented_steps(create_protonet(), "fc100")
    )
    return create_timer(lambda: list(islice(steps, EPISODES_PER_CALL)), EPISODES_PER_CALL)


def measure_accuracy(model: PrototypicalNetworks, images: ArrayDataset) -> float:
    """On 600 episodes. Each image is embedded once, as easyfsl's documentation advises."""
    batches = torch.utils.data.DataLoader(images, 64)
    embedded = utils.predict_embeddings(batches, model.backbone.eval(), device="cpu")
    model.train()
    tasks = create_task_loader(datasets.FeaturesDataset.from_dataframe(embedded), 600)
    return 100 * utils.evaluate(PrototypicalNetworks(nn.Identity()), tasks, "cpu", use_tqdm=False)


def set_up_evaluation() -> Timer:
    model, images = create_protonet(), ArrayDataset("fc100-test")
    return create_timer(lambda: measure_accuracy(model, images))


def set_up_query() -> Timer:
    model, (support, labels, queries, *_) = (
        create_protonet().eval(),
        next(iter(create_task_loader(ArrayDataset("fc100-test"), 1))),
    )
    with torch.no_grad():
        model.process_support_set(support, labels)
    return create_timer(torch.no_grad()(lambda: model(queries[:1])))


def measure_time_to_accuracy(
    dataset: str, target_accuracy: float, seed: int, max_seconds: float
) -> Timer:
    """Only its training is timed: neither its start nor the checks on validation classes."""
    model, validation, seconds = create_protonet(seed), ArrayDataset(f"{dataset}-validation"), 0.0
    steps = iter_documented_steps(model, dataset, seed)
    while seconds < max_seconds:
        start, interval_seconds = time.perf_counter(), max(10, seconds / 5)
        next(_ for _ in steps if time.perf_counter() > start + interval_seconds)
        seconds += time.perf_counter() - start
        state = random.getstate()  # Its sampler draws from `random`, which the check seeds.
        accuracy = measure_accuracy(model, validation)
        random.setstate(state)
        print(f"easyfsl on {dataset}: {accuracy:.1f}% after {seconds:.0f} s.")
        if accuracy >= target_accuracy:
            break
    return lambda: seconds


if __name__ == "__main__":
    serve_cases(
        {
            "episodes": set_up_episodes,
            "evaluate": set_up_evaluation,
            "query": set_up_query,
            "time_to_accuracy": measure_time_to_accuracy,
        }
    )
