"""A training script for `torchrun ranks.py DATA LOG`, whose dataset lists no paths."""

import json
import sys
import time
from pathlib import Path

import torch.distributed as dist
from setups import Computed
from torch.utils import data

if __name__ == "__main__":
    dist.init_process_group("gloo")
    dataset = Computed(120)
    sampler = data.DistributedSampler(dataset, seed=4)
    loader = data.DataLoader(dataset, batch_size=6, sampler=sampler, num_workers=1)
    epochs, starts = [], []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        patience = time.monotonic() + 30 * (epoch == 2)  # for the listener, on a busy machine
        while time.monotonic() < patience and Path(sys.argv[2]).read_text().count("plan.seal") < 4:
            time.sleep(0.05)
        starts.append(time.monotonic())
        epochs.append([])
        for names, _ in loader:
            epochs[-1] += " ".join(names).split()
            time.sleep(0.1)  # a step; files are learned beside the script, which never waits
            dist.barrier()
    result = {"rank": dist.get_rank(), "epochs": epochs, "starts": starts}
    sys.stdout.write(json.dumps(result) + "\n")
    dist.destroy_process_group()
