"""`paused.py DATA`: three epochs that each wait for a line of input before their last batch."""

import torch
from setups import Folder, loader

torch.manual_seed(0)
batches = loader(Folder(300))
for epoch in range(3):
    for step, _ in enumerate(batches):
        if step == len(batches) - 2:
            print(epoch, flush=True)
            input()
