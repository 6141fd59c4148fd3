"""Readers that tell the mount nothing, and what the mount makes of them."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cachefs.orders.sampler import permutation
from tests.harness import eventually

PATIENCE_S = 30  # the search runs only on idle cores


def write(root, names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(name)
    return list(names)


def walk(root):
    """Lists every folder, as a script does."""
    return [
        os.path.relpath(os.path.join(folder, name), root)
        for folder, _, names in os.walk(root)
        for name in names
    ]


def shuffled(samples, seed):
    return [samples[index] for index in permutation(len(samples), seed)]


def read(fast, samples):
    """In a new thread, as a new worker would. A sample is a name or several."""

    def work():
        for sample in samples:
            for name in [sample] if isinstance(sample, str) else sample:
                (fast / name).read_bytes()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def inferred(fast):
    return [p for p in fast.status()["plans"] if (p["group"] or "").startswith("inferred-")]


def plan_named(fast, words):
    return eventually(
        lambda: next((p for p in inferred(fast) if words in p["name"]), None), PATIENCE_S
    )


def reaches(fast, state):
    eventually(lambda: fast.status()["inference"]["state"] == state, PATIENCE_S)


def assert_found(fast, samples, seed=42):
    """From 32 samples; and the plan then predicts all of the others' files."""
    order = shuffled(samples, seed)
    files = sum(1 if isinstance(sample, str) else len(sample) for sample in order)
    read(fast, order[:32])
    name = f"seeded sampler, seed {seed}, epoch 0"
    eventually(lambda: plan_named(fast, name)["files"] == files)
    read(fast, order[32:])
    plan = plan_named(fast, name)
    assert plan["position"] == files and plan["accuracy"] > 0.98, fast.status()["plans"]
