"""A PyTorch script that shuffles rows or videos, and knows nothing of cachefs.

Arguments: DATA EPOCHS STEP_S BATCH, then a `Rows` or a `Videos` as JSON. It pauses and reports as
`training_script.py` does.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

from torch.utils.data import DataLoader, Dataset

from tools.bench.media import Videos
from tools.bench.rows import Rows

WORKERS = 2


class Samples(Dataset):
    def __init__(self, root: Path, data: Rows | Videos) -> None:
        self._load, self._count = data.loader(root), data.samples
        if isinstance(data, Videos):
            self.paths = [str(root / data.files(sample)[0]) for sample in range(data.samples)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> int:
        return self._load(index)


def main(root: str, epochs: str, step_s: str, batch: str, data: str) -> None:
    fields = json.loads(data)
    dataset = Samples(Path(root), (Rows if "format" in fields else Videos)(**fields))
    loader = DataLoader(dataset, batch_size=int(batch), shuffle=True, num_workers=WORKERS)
    for _ in range(int(epochs)):
        print("ready", flush=True)
        sys.stdin.readline()
        start, checksum = time.perf_counter(), 0
        for samples in loader:
            checksum += int(samples.sum())
            time.sleep(float(step_s))
        print(
            json.dumps({"epoch_s": time.perf_counter() - start, "checksum": checksum}), flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
