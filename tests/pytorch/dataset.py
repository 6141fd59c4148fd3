"""The files that the scripts in `scripts/` read."""

FILES = 300


def write_dataset(root, size_bytes=100):
    for folder, suffix in (("images", "jpg"), ("masks", "png")):
        (root / folder).mkdir(parents=True)
        for number in range(FILES):
            content = f"{folder} {number} ".encode().ljust(size_bytes, b".")
            (root / folder / f"{number:04}.{suffix}").write_bytes(content)
    return root
