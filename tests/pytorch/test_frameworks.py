"""The loaders of real libraries, on a cold cache that holds 40% of the data and a 3 ms origin.

`pytest -m heavy -s tests/pytorch/test_frameworks.py` prints the shares that docs/loaders.md gives.
"""

import io
import json
import random
import sys
import tarfile

import pytest

from tests import harness
from tests.pytorch.commands import SCRIPTS, call

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(400)]

IMAGES, IMAGE_BYTES = 2000, 30_000
SHARDS, SHARD_IMAGES, SHARD_IMAGE_BYTES = 400, 16, 10_000
STEP_S = 0.04  # 400 samples a second, which the slow origin can serve from two shared cores


def jpeg(number, size_bytes):
    from PIL import Image

    content = io.BytesIO()
    Image.new("RGB", (16, 16), tuple(number.to_bytes(3, "little"))).save(content, "JPEG")
    return content.getvalue() + random.Random(number).randbytes(size_bytes)


def write_images(root):
    names = [f"class{number % 10}/{number:05}.jpg" for number in range(IMAGES)]
    for number, name in enumerate(names):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(jpeg(number, IMAGE_BYTES))
    return names


def write_coco(root):
    images = [{"id": 7 * n + 3, "file_name": name} for n, name in enumerate(write_images(root))]
    random.Random(0).shuffle(images)
    (root / "coco.json").write_text(json.dumps({"images": images, "annotations": []}))


def shards(count):
    for shard in range(count):
        numbers = range(shard * SHARD_IMAGES, (shard + 1) * SHARD_IMAGES)
        yield f"{shard:04}", {number: jpeg(number, SHARD_IMAGE_BYTES) for number in numbers}


def write_tars(root):
    for name, images in shards(SHARDS):
        with tarfile.open(root / f"{name}.tar", "w") as tar:
            for number, content in images.items():
                member = tarfile.TarInfo(f"{number}.jpg")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def write_parquet(root, count=SHARDS):
    import pyarrow
    from pyarrow import parquet

    for name, images in shards(count):
        table = pyarrow.table({"jpg": list(images.values())})
        parquet.write_table(table, root / f"{name}.parquet")


IMAGE_LOADERS = """timm timm_multi_epochs timm_repeat_aug imagefolder trainer stateful
    accelerate_skip accelerate_subset lightning"""
WRITERS = {
    **dict.fromkeys(IMAGE_LOADERS.split(), write_images),
    "coco": write_coco,
    **dict.fromkeys(["webdataset", "webdataset_pipeline", "webdataset_resampled"], write_tars),
    "parquet_pyarrow": write_parquet,
    # Each worker begins ten shards at once, and a first shard cannot be foreseen.
    "parquet_datasets": lambda root: write_parquet(root, 3 * SHARDS),
}


@pytest.mark.parametrize("name", WRITERS)
def test_few_opens_wait_and_results_are_identical(name, data, slow, mount, monkeypatch):
    WRITERS[name](data)
    for path in data, *data.rglob("*"):  # or each of a library's many walks asks the origin again
        harness.backdate(path)
    data_bytes = sum(path.stat().st_size for path in data.rglob("*.*"))
    script = [sys.executable, SCRIPTS / "frameworks.py", name]
    step_s = STEP_S / 2 if name == "parquet_datasets" else STEP_S
    bare = call(*script, data, 0)
    assert bare.returncode == 0, bare.stderr
    monkeypatch.setattr(harness, "STUCK_AFTER_S", 300)
    slow.set_latency(0.003)
    fast = mount(slow.path, "--size", f"{int(0.4 * data_bytes) >> 10}K", stuck_after_s=400)

    run = harness.cachefs("run", "--json", *script, fast.path, str(step_s), timeout=300)

    result, report = (json.loads(text.splitlines()[-1]) for text in (run.stdout, run.stderr))
    first, second = shares = [waited / opens for opens, waited in result["epochs"]]
    print(name, *(f"{share:.1%}" for share in shares), result["epochs"])
    assert result["digest"] == json.loads(bare.stdout.splitlines()[-1])["digest"]
    assert "cachefs: " not in run.stderr
    assert report["epochs"] == 2
    assert report["plans"] >= 2  # else the mount found the order by itself
    assert first <= 0.10
    assert second <= 0.02
