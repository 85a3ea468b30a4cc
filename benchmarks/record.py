"""Results as JSON lines, so that a stopped run goes on where it was."""

import ctypes
import gc
import json
import re
import time
from pathlib import Path

import torch

from captum_graph._engine import recall

FOLDER = Path(__file__).parent / "results"
DOCS = Path(__file__).parent.parent / "docs"


class Record:
    """One suite's results. ``redo`` measures again; ``only`` skips keys that lack its words."""

    def __init__(self, suite, redo=False, only=()):
        self.file, self.redo, self.only = FOLDER / f"{suite}.jsonl", redo, only
        self._fresh = set()

    def rows(self):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return {tuple(row.pop("key")): row for row in map(json.loads, lines)}

    def measure(self, key, function, *args):
        key = tuple(map(str, key))
        if not all(set(words.split(",")) & set(key) for words in self.only):
            return
        if key in self._fresh or (not self.redo and key in self.rows()):
            return
        measured = function(*args).items()
        row = {name: v if isinstance(v, int) else float(f"{v:.4g}") for name, v in measured}
        self._fresh.add(key)
        print(" / ".join(key), row, flush=True)
        FOLDER.mkdir(exist_ok=True)
        with self.file.open("a") as file:
            file.write(json.dumps({"key": key, **row}) + "\n")

    def tidy(self):
        """Keep only the latest result for each key."""
        rows = (json.dumps({"key": key, **row}) + "\n" for key, row in self.rows().items())
        self.file.write_text("".join(rows))


def timed(function, *args, **kwargs):
    """The result and the seconds, with the self-checks that an earlier run would have saved."""
    recall._BY_MODEL.clear()
    return _timed(function, *args, **kwargs)


def _timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def best_of(repeats, function, *args, **kwargs):
    return min(timed(function, *args, **kwargs)[1] for _ in range(repeats))


def best_time(function, budget=1.0, warm=False):
    """The result, and the least time of as many runs as fit in ``budget`` seconds.

    ``warm`` runs follow two others, and keep what those found out.
    """
    clock = _timed if warm else timed
    for _ in range(2 * warm):
        function()
    result, seconds = clock(function)
    times = [seconds]
    while sum(times) < budget or (len(times) < 2 and seconds < 2 * budget):
        times.append(clock(function)[1])
    return result, min(times)


def peak_growth(function, *args):
    """The result, and how many MiB the process grew by at most while it ran. Linux only."""

    def kibibytes(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, result = kibibytes("VmRSS"), function(*args)
    return result, (kibibytes("VmHWM") - before) / 1024


def publish(suite, tables):
    """Replace what stands between the suite's two markers, on the page that has them."""
    marker = f"<!-- {suite} -->"
    for page in DOCS.glob("*.md"):
        parts = page.read_text(encoding="utf-8").split(marker)
        if len(parts) == 3:
            page.write_text(marker.join([parts[0], f"\n\n{tables}\n", parts[2]]), encoding="utf-8")


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines) + "\n"
