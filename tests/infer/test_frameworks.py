"""The real libraries' samplers and lists, and the long run of random streams."""

import pytest

from cachefs.infer import search
from cachefs.infer.evidence import Sighting
from tests.infer.readers import plan_named, write
from tests.infer.test_search import by_small_seeds, first_match, random_sightings, trails

pytestmark = pytest.mark.heavy

NAMES = [f"train/{kind}/{n}.jpg" for kind in ("cat", "cat-big", "n10", "n9") for n in range(100)]


def assert_followed(fast, name):
    plan = plan_named(fast, name)
    assert plan["position"] == plan["files"] == len(NAMES) and plan["accuracy"] > 0.95


def test_hugging_faces_trainer_on_an_image_folder(data, mount, tmp_path):
    import torch
    from torchvision.datasets import ImageFolder
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        steps = 0

        def forward(self, lengths):
            self.steps += 1
            if self.steps == 2:
                plan_named(fast, "epoch 1")
            return {"loss": super().forward(lengths).mean()}

    def collate(samples):
        return {"lengths": torch.tensor([[float(length)] for length, _ in samples])}

    def load(path):
        with open(path, "rb") as file:
            return len(file.read())

    write(data, [*NAMES, "train/README.md", "train/cat/notes.txt"])
    fast = mount(data)
    settings = TrainingArguments(
        tmp_path / "out",
        num_train_epochs=2,
        per_device_train_batch_size=8,
        dataloader_num_workers=2,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    dataset = ImageFolder(fast / "train", loader=load)
    Trainer(Model(1, 1), settings, collate, dataset).train()
    assert_followed(fast, "seeded sampler, seed 42, epoch 1")


def test_timms_list_under_a_distributed_sampler(data, mount):
    from timm.data import ImageDataset
    from torch.utils.data import DistributedSampler

    write(data, NAMES)
    fast = mount(data)
    dataset = ImageDataset(str(fast / "train"), load_bytes=True)
    for turn, index in enumerate(DistributedSampler(dataset, 1, 0)):
        assert dataset[index]
        if turn == 32:
            plan_named(fast, "epoch 1")
    assert_followed(fast, "seed 0, epoch 0")


def test_accelerates_batches_on_a_later_machine():
    from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
    from torch.utils.data import BatchSampler

    sampler = SeedableRandomSampler(range(50_000), data_seed=42)
    shard = BatchSamplerShard(BatchSampler(sampler, 32, False), 16, 11)
    order = [sample for batch in shard for sample in batch]
    assert by_small_seeds(Sighting(50_000, trails(order))).shuffle.seed == 42


@pytest.mark.timeout(600)
def test_no_false_lock_in_ten_thousand_random_streams():
    for sighting in random_sightings(10_000, [64, 100, 200, 500, 1600, 5000]):
        assert not first_match(search.likely_seeds([sighting]))
