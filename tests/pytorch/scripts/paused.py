"""`paused.py DATA`: three epochs, each waiting for a line of input halfway and near its end."""

import torch
from setups import Folder, loader

torch.manual_seed(0)
batches = loader(Folder(300))
for epoch in range(3):
    for step, _ in enumerate(batches):
        if step in (len(batches) // 2, len(batches) - 2):
            print(epoch, flush=True)
            input()
