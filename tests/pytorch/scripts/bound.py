"""`bound.py DATA DECODE_S`: two epochs whose samples cost a read and that much CPU time each."""

import sys
import time

from setups import Folder
from torch.utils import data


class Decoded(Folder):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        done = time.thread_time() + float(sys.argv[2])
        while time.thread_time() < done:
            pass
        return sample


loader = data.DataLoader(Decoded(100), 10, shuffle=True, num_workers=2, persistent_workers=True)
for _ in range(2):
    for _ in loader:
        pass
