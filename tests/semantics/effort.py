"""How long the random tests run: briefly and always alike, unless tools/stress.py says more."""

import os

SCALE = int(os.environ.get("CACHEFS_STRESS_SCALE", "1"))
SEED = int(os.environ.get("CACHEFS_STRESS_SEED", "0"))
