"""Scores as Parquet: a row per graph, with its id, its flat scores and their shape."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from captum_graph.errors import InputError

_PARTS = "part-*.parquet"


def part_path(folder: Path, shard: int) -> Path:
    return folder / _PARTS.replace("*", f"{shard:06d}")


def _suffix(key: Any) -> str:
    return "" if key is None else ":" + (key if isinstance(key, str) else ":".join(key))


def to_parquet(ids: Any, results: Sequence[Any], errors: Sequence[str | None], keys: Any) -> bytes:
    """``keys`` are the node or edge types that results have, or ``[None]``."""
    import pyarrow as pa
    from pyarrow import parquet

    columns = {"id": ids}
    for key in keys:
        own = [each if key is None or each is None else each[key] for each in results]
        values = [None if t is None else t.float().flatten().cpu().numpy() for t in own]
        shapes = [None if t is None else list(t.shape) for t in own]
        columns["scores" + _suffix(key)] = pa.array(values, pa.large_list(pa.float32()))
        columns["shape" + _suffix(key)] = pa.array(shapes, pa.list_(pa.int64()))
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table(columns | {"error": pa.array(errors, pa.string())}), sink)
    return sink.getvalue().to_pybytes()


def keys_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, Mapping) else [None]


def read_scores(folder: str | os.PathLike) -> Iterator[tuple[Any, Any]]:
    """Each graph's id and scores, in order, as ``attribute`` returns them; ``None`` if it failed.

    Only finished parts are read, one at a time.
    """
    from pyarrow import parquet

    parts = sorted(Path(folder).glob(_PARTS), key=lambda part: (len(part.name), part.name))
    if not parts:
        raise InputError(f"{folder} holds no scores")
    for part in parts:
        table = parquet.read_table(part)
        suffixes = [name[6:] for name in table.column_names if name.startswith("scores")]
        typed = {_key(suffix): _tensors(table, suffix) for suffix in suffixes}
        for row, name in enumerate(table["id"].to_pylist()):
            own = {key: column[row] for key, column in typed.items()}
            failed = any(value is None for value in own.values())
            yield name, None if failed else own.get(None, own)


def _key(suffix: str) -> Any:
    names = tuple(suffix[1:].split(":"))
    return None if not suffix else names if len(names) == 3 else suffix[1:]


def _tensors(table: Any, suffix: str) -> list[Any]:
    rows = zip(table["scores" + suffix].to_numpy(), table["shape" + suffix].to_pylist())
    return [
        None if shape is None else torch.from_numpy(np.array(v)).view(shape) for v, shape in rows
    ]
