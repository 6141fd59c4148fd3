"""`FOLDERS=A:B readers.py KIND`: two epochs of a way of reading that is easy to misreport."""

import itertools
import os
import sys

import numpy as np
import setups
from torch.utils import data

KIND = sys.argv[1]
FOLDERS = os.environ["FOLDERS"].split(":")


class Pairs(setups.Sized):
    """Names no folder, and no path."""

    def __getitem__(self, index):
        return [setups.read(f"{folder}/images/{index:04}.jpg") for folder in FOLDERS]


class Mapped(setups.Sized):
    def __init__(self, size):
        super().__init__(size)
        self.rows = np.memmap(f"{FOLDERS[0]}/images/0000.jpg", mode="r")

    def __getitem__(self, index):
        return int(self.rows[index])


def main():
    setups.ROOT = FOLDERS[0]
    dataset = {"pairs": Pairs, "mapped": Mapped}.get(KIND, setups.Folder)(100)
    loader = data.DataLoader(dataset, 10, shuffle=True, num_workers=1)
    next(iter(loader))
    if KIND == "mapped":  # an endless loader, whose workers run into a third epoch
        endless = setups.Repeat(loader.batch_sampler)
        batches = iter(data.DataLoader(dataset, batch_sampler=endless, num_workers=1))
        list(itertools.islice(batches, 20))
    else:
        for _ in range(2):
            list(loader)


main()
