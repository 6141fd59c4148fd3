"""An ordinary shuffling PyTorch script. Prints each batch's loss, and a digest of the weights."""

import argparse
import glob
import hashlib

import numpy as np
import torch


class Samples(torch.utils.data.Dataset):
    def __init__(self, root):
        self.paths = glob.glob(f"{root}/*/*.bin")  # unsorted, so the listing's order counts

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        values = np.fromfile(self.paths[index], np.uint8).reshape(-1, 64).mean(axis=0) / 255
        return torch.tensor(values, dtype=torch.float32), int(self.paths[index].split("/")[-2][1:])


parser = argparse.ArgumentParser()
parser.add_argument("--data")
root = parser.parse_args().data
torch.manual_seed(0)
model = torch.nn.Linear(64, 4)
loader = torch.utils.data.DataLoader(Samples(root), batch_size=8, shuffle=True, num_workers=2)
for _epoch in range(2):
    for inputs, labels in loader:
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        print(loss.item())
print(hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest())
