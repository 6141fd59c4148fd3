"""An ordinary PyTorch training script, which knows nothing of cachefs.

Arguments: DATA EPOCHS [SEED].

It runs alone or under `torchrun`. A sleep stands in for the accelerator. Rank 0 waits for a line on
standard input before each epoch, so that the benchmark can empty RAM, and prints its times after.
"""

from __future__ import annotations

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler

GLOBAL_BATCH = 32
WORKERS = 2  # over all ranks
STEP_S = 0.08


class Photos(Dataset):
    def __init__(self, root: Path) -> None:
        self.samples = [(str(path), 0) for path in sorted(root.glob("*/*/*.jpg"))]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        with Image.open(path) as image:
            if image.info["comment"].decode() != os.path.basename(path):
                raise ValueError(f"{path} holds another file's bytes")
            image.draft("RGB", (32, 32))
            pixels = image.resize((32, 32)).tobytes()
        return torch.frombuffer(bytearray(pixels), dtype=torch.uint8), label


def main(root: Path, epochs: int, seed: int | None = None) -> None:
    if seed is not None:
        torch.manual_seed(seed)
    torch.nn.Linear(32 * 32 * 3, 10)  # a model's initialisation moves the generator on
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        dist.init_process_group("gloo")
    dataset = Photos(root)
    sampler = DistributedSampler(dataset) if ranks > 1 else None
    loader = DataLoader(
        dataset,
        batch_size=GLOBAL_BATCH // ranks,
        shuffle=sampler is None,
        sampler=sampler,
        num_workers=WORKERS // ranks,
    )
    for epoch in range(epochs):
        if rank == 0:
            print("ready", flush=True)
            sys.stdin.readline()
        if sampler:
            sampler.set_epoch(epoch)
            dist.barrier()
        start, arrivals = time.perf_counter(), []
        for _ in loader:
            if sampler:
                dist.all_reduce(torch.zeros(1))
            arrivals.append(time.perf_counter() - start)
            time.sleep(STEP_S)
        if rank == 0:
            times = {"epoch_s": time.perf_counter() - start, "first_step_s": arrivals[0]}
            print(json.dumps(times), flush=True)
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
