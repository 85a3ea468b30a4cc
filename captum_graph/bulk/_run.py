"""Explains a dataset shard by shard on Ray Data."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from captum_graph import errors
from captum_graph._engine.guard import reachable_modules
from captum_graph._engine.inputs import is_one_graph, read_one
from captum_graph._engine.tasks import check_positive
from captum_graph._files import write_atomically
from captum_graph._progress import progress
from captum_graph.bulk import _manifest
from captum_graph.bulk._cluster import connected
from captum_graph.bulk._table import keys_of, part_path, to_parquet
from captum_graph.errors import CaptumGraphError, CaptumGraphWarning, InputError

_SAMPLED = 64
"""Graphs that stand for a dataset in the manifest. Strings all count."""


class Summary(NamedTuple):
    rows: int
    failed: int
    """The rows that have an ``error`` and no scores."""
    resumed: int
    """The rows that an earlier run had written."""


@dataclass
class _Work:
    explainer: Any
    inputs: Any
    to_graph: Callable[[Any], Any] | None
    ids: Any
    options: dict[str, Any]

    @property
    def device(self) -> torch.device:
        modules = reachable_modules(self.explainer.forward_func)
        return next((p.device for m in modules for p in m.parameters()), torch.device("cpu"))

    def graph(self, position: int, validate: bool = True) -> tuple[Any, str | None]:
        """The graph, or why the item is none."""
        item = self.inputs[position]
        try:
            graph = item if self.to_graph is None else self.to_graph(item)
            if graph is None:
                return None, "to_graph returned None"
            if validate:
                read_one(graph, check_features=True)
        except ValueError as error:
            return None, str(error)
        return graph, None

    def explain(
        self, positions: Sequence[int], validate: bool = False
    ) -> tuple[list[Any], list[str | None]]:
        """Graphs are validated one by one, which is slow, only after they have failed together."""
        graphs, reasons = zip(*(self.graph(position, validate) for position in positions))
        good = [graph for graph in graphs if graph is not None]
        if (device := self.device).type != "cpu":
            good = [copy.copy(graph).to(device) for graph in good]
        options: dict[str, Any] = self.options | {"show_progress": False}
        target: Any = options.get("target")
        if _is_per_graph(target):
            options["target"] = [int(target[p]) for p, g in zip(positions, graphs) if g is not None]
        try:
            found = iter(self.explainer.attribute(good, **options))
        except InputError as error:
            if not validate:
                return self.explain(positions, validate=True)
            raise InputError(f"among the inputs from number {positions[0]} on: {error}") from error
        return [None if graph is None else next(found) for graph in graphs], list(reasons)


def attribute_to_parquet(
    explainer: Any,
    inputs: Any,
    folder: str | os.PathLike,
    *,
    to_graph: Callable[[Any], Any] | None = None,
    ids: Sequence[int | str] | None = None,
    shard_size: int = 4096,
    workers: int | None = None,
    show_progress: bool | None = None,
    **options: Any,
) -> Summary:
    """Explain every graph on Ray's workers, and write a Parquet file per shard.

    A file appears whole or not at all, and the same call again does only the shards that are
    missing. It runs on the Ray that is initialised or that ``RAY_ADDRESS`` names, and else on a
    local one, which listens on loopback only and reports no usage.

    Args:
        explainer: Any of ours, fitted if it needs to be.
        inputs: A list or an indexable dataset of graphs, or of what ``to_graph`` makes one of. An
            item that is no valid graph gets a row with an ``error``.
        folder: New, empty or from the same call before. All workers must see it at this path.
        ids: A distinct one per graph. The default is its position.
        workers: The most shards in work at once. The default is one per CPU, or per GPU if the
            model is on one.
        options: For ``attribute``, such as ``target``, or a TAGE's ``head`` and ``task``.
    """
    import pyarrow as pa
    from pyarrow import parquet

    check_positive("shard_size", shard_size)
    check_positive("workers", 1 if workers is None else workers)
    count = _check(inputs, ids, options)
    work = _Work(
        explainer, inputs, to_graph, pa.array(range(count) if ids is None else ids), options
    )
    # Bad arguments fail here, before anything is written or started.
    usable = list(islice((p for p in range(min(count, 1000)) if work.graph(p)[1] is None), 4))
    if not usable:
        raise InputError(f"none of the first inputs is a graph: {work.graph(0)[1]}")
    keys, folder = keys_of(work.explain(usable)[0][0]), Path(folder).resolve()
    _manifest.claim(folder, _describe(work, count, shard_size))
    shards = {
        part_path(folder, number): range(first, min(first + shard_size, count))
        for number, first in enumerate(range(0, count, shard_size))
    }
    missing = {part: rows for part, rows in shards.items() if not part.exists()}
    if missing:
        _write_on_ray(work, keys, missing, workers, show_progress)
    if unseen := [part for part in shards if not part.exists()]:
        raise InputError(f"a worker wrote {unseen[0]} where this machine cannot see it")
    failed = count - sum(parquet.read_table(p, columns=["error"])[0].null_count for p in shards)
    if failed:
        message = f"{failed:,} of {count:,} inputs are no valid graph: see the column 'error'"
        warnings.warn(message, CaptumGraphWarning, stacklevel=2)
    return Summary(count, failed, count - sum(map(len, missing.values())))


def _write_on_ray(
    work: _Work, keys: list[Any], shards: dict[Path, range], workers: int | None, shown: bool | None
) -> None:
    with connected():
        import ray.data

        shared, gpus = ray.put(work), int(work.device.type == "cuda")

        def write(task: dict[str, Any]) -> dict[str, Any]:
            work, rows = ray.get(shared), range(task["start"], task["stop"])
            ids = work.ids[rows.start : rows.stop]
            try:
                results, reasons = work.explain(rows)
            except CaptumGraphError as error:  # Ray would wrap it in a class of its own.
                return {"rows": 0, "kind": type(error).__name__, "error": str(error)}
            write_atomically(str(task["part"]), to_parquet(ids, results, reasons, keys))
            return {"rows": len(rows), "kind": "", "error": ""}

        tasks = [{"part": str(p), "start": r.start, "stop": r.stop} for p, r in shards.items()]
        plan = ray.data.from_items(tasks, override_num_blocks=len(tasks))
        plan.context.enable_progress_bars = False
        pool = ray.data.TaskPoolStrategy(workers)
        with progress(sum(map(len, shards.values())), "graph", shown) as bar:
            for done in plan.map(write, compute=pool, num_gpus=gpus).iter_rows():
                if done["error"]:
                    raise getattr(errors, done["kind"], InputError)(done["error"])
                bar.update(int(done["rows"]))


def _is_per_graph(target: Any) -> bool:
    return (
        not isinstance(target, str) and target is not None and torch.as_tensor(target).numel() > 1
    )


def _check(inputs: Any, ids: Any, options: dict[str, Any]) -> int:
    indexable = isinstance(inputs, Sized) and hasattr(inputs, "__getitem__")
    if not indexable or isinstance(inputs, (str, dict)) or is_one_graph(inputs) or not len(inputs):
        raise InputError("inputs must be a list or an indexable dataset, and not empty")
    count, target = len(inputs), options.get("target", 0)
    if ids is not None and not len(ids) == len(set(ids)) == count:
        raise InputError(f"ids has {len(set(ids)):,} distinct values for {count:,} inputs")
    if _is_per_graph(target) and len(target) != count:
        raise InputError(f"target has {len(target)} entries, but there are {count} inputs")
    refused: list[str] = [
        name for name in ("index", "links", "return_convergence_delta") if name in options
    ]
    refused += [
        name for name in ("wrt", "baselines") if isinstance(options.get(name), (tuple, list))
    ]
    if refused:
        raise InputError(f"each graph gives one row of scores, so {refused[0]}= cannot be as given")
    return count


def _describe(work: _Work, count: int, shard_size: int) -> dict[str, Any]:
    parts: list[Any] = list(work.inputs) if isinstance(work.inputs[0], str) else []
    for position in torch.linspace(0, count - 1, _SAMPLED).long().unique().tolist():
        if (native := work.graph(position)[0]) is not None:
            graph = read_one(native)[1]
            parts += [*graph.edge_indices, *graph.fields.values()]
    subject = work.explainer._subject
    return {
        "method": [work.explainer.get_name(), subject.masking, subject.undirected],
        "explainer": _manifest.describe(work.explainer),
        "options": _manifest.describe(work.options),
        "inputs": [count, _manifest.digest(parts)],
        "ids": _manifest.digest(work.ids.to_pylist()),
        "shard_size": shard_size,
    }
