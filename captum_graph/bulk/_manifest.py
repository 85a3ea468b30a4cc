"""Ties a folder to one job, so that a restart cannot mix the results of two."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from captum_graph._engine.guard import reachable_modules
from captum_graph._files import write_atomically
from captum_graph._learning.storage import fingerprint
from captum_graph.errors import InputError

FORMAT_VERSION = 1
_NAME = "_manifest.json"  # Parquet readers skip names that start with an underscore.


def digest(values: Iterable[Any]) -> str:
    total = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            value = (tuple(value.shape), value.detach().double().cpu().numpy().tobytes())
        total.update(repr(value).encode())
    return total.hexdigest()[:16]


def describe(value: Any) -> Any:
    """A model by its weights, a tensor or list by its digest, and a plain setting as it is."""
    if callable(value):
        states = (module.state_dict().values() for module in reachable_modules(value))
        return digest(
            sorted(fingerprint(t for state in states for t in state if isinstance(t, Tensor)))
        )
    if isinstance(value, dict):
        return {name: describe(each) for name, each in value.items()}
    if isinstance(value, (Tensor, list, tuple)):
        return digest([value] if isinstance(value, Tensor) else value)
    if hasattr(value, "__dict__"):
        return describe({k: v for k, v in vars(value).items() if not k.startswith("_")})
    return value if isinstance(value, (bool, int, float, str, type(None))) else digest([value])


def claim(folder: Path, job: dict[str, Any]) -> None:
    """Make the folder this job's, or check that it already is."""
    file, wanted = folder / _NAME, json.loads(json.dumps({"format": FORMAT_VERSION, **job}))
    folder.mkdir(parents=True, exist_ok=True)
    if not file.exists():
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise InputError(f"{folder} holds other files: pass a new or empty folder")
        write_atomically(file, json.dumps(wanted, indent=1).encode())
        return
    try:
        found = dict(json.loads(file.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is damaged ({error}): pass a new folder") from error
    if differing := [name for name in wanted if found.get(name) != wanted[name]]:
        raise InputError(
            f"{folder} holds the results of another job, which differs in {', '.join(differing)}: "
            "pass a new folder, or the same arguments to resume"
        )
