"""`frameworks.py NAME DATA STEP_S`: trains with the loader of a real library.

Prints a line of JSON: a digest of every batch and random state and, if DATA is on a mount, each
epoch's opens and how many of them waited for the origin. Only that counting knows of cachefs.
"""

import glob
import hashlib
import io
import json
import os
import random
import sys
import tempfile
import time

import numpy as np
import torch
from torch.utils import data

from cachefs.channel import Channel, locate

NAME, ROOT, STEP_S = sys.argv[1], sys.argv[2], float(sys.argv[3])
EPOCHS, BATCH, WORKERS = 2, 16, 2
OPTIONS = {"batch_size": BATCH, "num_workers": WORKERS}

digest, counts = hashlib.sha256(), []


def step(batch):
    for part in batch.values() if isinstance(batch, dict) else batch:
        digest.update(part.numpy().tobytes())
    time.sleep(STEP_S)


def count():
    digest.update(torch.get_rng_state().numpy().tobytes())
    digest.update(repr((random.getstate(), np.random.get_state())).encode())
    if STEP_S:
        with Channel(locate(ROOT)[0].mountpoint) as channel:
            status = channel.call("status")
        counts.append((status["opens"], status["opens_by_tier"]["origin"]))


def train(loader_of):
    count()
    for epoch in range(EPOCHS):
        for batch in loader_of(epoch):
            step(batch)
        count()


def pixels(image):
    return torch.tensor(np.array(image.convert("RGB"))) * torch.rand(())


def image_folder():
    from torchvision.datasets import ImageFolder

    return ImageFolder(ROOT, pixels)


def with_timm(**options):
    from timm.data import create_dataset, create_loader

    if options.get("distributed"):
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    options.update(OPTIONS, is_training=True, use_prefetcher=False)
    loader = create_loader(create_dataset("", ROOT, is_training=True), 16, **options)

    def loader_of(epoch):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        return loader

    train(loader_of)


def hugging_face_images():
    from datasets import load_dataset

    rows = load_dataset("imagefolder", data_dir=ROOT, split="train", cache_dir=scratch.name)
    return rows.train_test_split(0.05, seed=1)["train"].with_transform(
        lambda batch: {"x": list(map(pixels, batch["image"])), "labels": batch["label"]}
    )


def imagefolder():
    loader = data.DataLoader(hugging_face_images(), shuffle=True, **OPTIONS)
    train(lambda epoch: loader)


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            step([x, labels])
            return {"loss": self.bias.sum()}

    class Counting(TrainerCallback):
        def on_train_begin(self, *_, **__):
            count()

        on_epoch_end = on_train_begin

    arguments = TrainingArguments(
        scratch.name,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        dataloader_num_workers=WORKERS,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    images = hugging_face_images()
    Trainer(Model(1, 1), arguments, train_dataset=images, callbacks=[Counting()]).train()


def coco():
    from torchvision.datasets import CocoDetection

    dataset = CocoDetection(ROOT, f"{ROOT}/coco.json", pixels, len)
    loader = data.DataLoader(dataset, shuffle=True, **OPTIONS)
    train(lambda epoch: loader)


def stateful():
    """The first epoch resumes from a checkpoint."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    before, loader = (StatefulDataLoader(image_folder(), shuffle=True, **OPTIONS) for _ in range(2))
    next(iter(before))
    loader.load_state_dict(before.state_dict())
    del before
    train(lambda epoch: loader)


def accelerate(sampler=None, skipped=0):
    """As the second of two processes."""
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    Accelerator(cpu=True)
    dataset = image_folder()
    sampler = sampler(range(40, len(dataset))) if sampler else data.RandomSampler(dataset)
    plain = data.DataLoader(dataset, sampler=sampler, **OPTIONS)
    loader = prepare_data_loader(plain, num_processes=2, process_index=1)
    train(lambda epoch: skip_first_batches(loader, skipped) if skipped and not epoch else loader)


def lightning():
    """Given a sampler of the script's, Lightning wraps it in `DistributedSamplerWrapper`."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            step(batch)
            return self.weight * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def on_train_start(self):
            assert type(self.trainer.train_dataloader.sampler).__name__.endswith("SamplerWrapper")

        def on_train_epoch_end(self):
            count()

    dataset = image_folder()
    sampler = data.WeightedRandomSampler([1 + label for label in dataset.targets], len(dataset))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", max_epochs=EPOCHS, **quiet)
    count()
    trainer.fit(Model(), data.DataLoader(dataset, sampler=sampler, **OPTIONS))


def decoded(content):
    from PIL import Image

    return pixels(Image.open(io.BytesIO(content)))


def with_webdataset(kind):
    import webdataset as wds

    shards = sorted(glob.glob(f"{ROOT}/*.tar"))

    def loader_of(epoch):
        if kind == "pipeline":  # shuffled before they are split, as open_clip has it
            stages = wds.detshuffle(2000, 1000, epoch=epoch), wds.split_by_node, wds.split_by_worker
            samples = wds.DataPipeline(
                wds.SimpleShardList(shards), *stages, wds.tarfile_to_samples()
            )
        elif kind == "resampled":
            drawn = wds.ResampledShards(shards, len(shards) // WORKERS, epoch, deterministic=True)
            samples = wds.DataPipeline(drawn, wds.tarfile_to_samples())
        else:
            samples = wds.WebDataset(shards, shardshuffle=100, seed=epoch)
        shuffled = samples.compose(wds.shuffle(16, seed=epoch), wds.to_tuple("jpg"))
        return wds.WebLoader(shuffled.compose(wds.map_tuple(decoded)), **OPTIONS)

    train(loader_of)


def streamed_parquet():
    from datasets import load_dataset

    files = sorted(glob.glob(f"{ROOT}/*.parquet"))
    rows = load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=scratch.name
    )
    rows = rows.shuffle(seed=1, buffer_size=20).map(lambda row: {"jpg": decoded(row["jpg"])})
    loader = data.DataLoader(rows, **OPTIONS)
    train(lambda epoch: rows.set_epoch(epoch) or loader)


def pyarrow_parquet():
    from pyarrow.parquet import ParquetFile

    class Rows(data.IterableDataset):
        def __init__(self):
            self.files = sorted(glob.glob(f"{ROOT}/*.parquet"))

        def __iter__(self):
            worker = data.get_worker_info()
            order = np.random.default_rng(worker.seed - worker.id).permutation(len(self.files))
            for number in order[worker.id :: WORKERS]:
                for batch in ParquetFile(self.files[number]).iter_batches(4):
                    yield from ([decoded(row["jpg"])] for row in batch.to_pylist())

    loader = data.DataLoader(Rows(), **OPTIONS)
    train(lambda epoch: loader)


LOADERS = {
    "timm": with_timm,
    "timm_multi_epochs": lambda: with_timm(use_multi_epochs_loader=True),
    "timm_repeat_aug": lambda: with_timm(distributed=True, num_aug_repeats=3),
    "imagefolder": imagefolder,
    "trainer": trainer,
    "coco": coco,
    "stateful": stateful,
    "accelerate_skip": lambda: accelerate(skipped=5),
    "accelerate_subset": lambda: accelerate(data.SubsetRandomSampler),
    "lightning": lightning,
    "webdataset": lambda: with_webdataset("plain"),
    "webdataset_pipeline": lambda: with_webdataset("pipeline"),
    "webdataset_resampled": lambda: with_webdataset("resampled"),
    "parquet_datasets": streamed_parquet,
    "parquet_pyarrow": pyarrow_parquet,
}

if __name__ == "__main__":
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
    random.seed(1)
    np.random.seed(2)
    torch.manual_seed(3)
    scratch = tempfile.TemporaryDirectory()
    LOADERS[NAME]()
    print(
        json.dumps(
            {
                "digest": digest.hexdigest(),
                "epochs": np.diff(counts, axis=0).tolist() if counts else [],
            }
        )
    )
