"""`hooked.py DATA [START_METHOD]`: two epochs of a dataset that lists no paths.

It waits for a line of input after its imports and in each epoch, and ends with a digest of all its
results and random states. With RANK set, it is one of two ranks.
"""

import hashlib
import os
import random
import sys

import torch
from torch.utils import data

ROOT = sys.argv[1]


class Numbered(data.Dataset):
    def __len__(self):
        return 300

    def __getitem__(self, index):
        with open(f"{ROOT}/images/{index:04}.jpg", "rb") as file:
            return sum(file.read()) + random.random() + torch.rand(()).item()


def pause(word):
    print(word, flush=True)
    input()


if __name__ == "__main__":
    pause("imported")
    random.seed(1)
    torch.manual_seed(2)
    dataset, digest = Numbered(), hashlib.sha256()
    options = {"shuffle": True}
    if "RANK" in os.environ:
        options = {"sampler": data.DistributedSampler(dataset, 2, int(os.environ["RANK"]))}
    if sys.argv[2:]:
        options.update(num_workers=1, multiprocessing_context=sys.argv[2], persistent_workers=True)
    loader = data.DataLoader(dataset, batch_size=10, **options)
    for epoch in range(2):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for step, batch in enumerate(loader):
            digest.update(repr(batch.tolist()).encode())
            if step == (len(loader) - 1 if epoch == 0 else 5):
                pause(f"epoch {epoch}")
    digest.update(repr((random.getstate(), torch.get_rng_state().tolist())).encode())
    print(digest.hexdigest())
