"""Speed and quality, beside the peers. Run `python -m benchmarks --help`."""

import os

os.environ.setdefault("DGLBACKEND", "pytorch")
