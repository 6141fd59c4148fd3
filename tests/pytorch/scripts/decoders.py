"""`decoders.py DATA`: prints the files of two epochs, which C libraries open unseen by Python."""

import json
import sys

import cv2
import decord
from setups import Sized, loader


class Clips(Sized):
    def __getitem__(self, index):
        video, poster = f"{39 - index}.mp4", f"{39 - index}.png"
        frame = decord.VideoReader(f"{sys.argv[1]}/{video}")[0].asnumpy()
        return f"{video} {poster}", frame.sum() + cv2.imread(f"{sys.argv[1]}/{poster}").sum()


batches = loader(Clips(40), num_workers=2, collate_fn=list)
print(json.dumps([" ".join(n for batch in batches for n, _ in batch).split() for _ in range(2)]))
