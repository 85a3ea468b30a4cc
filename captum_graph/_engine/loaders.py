"""Tells what a data loader does to its dataset."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.utils import data

from captum_graph.backend import backend_named

_RANDOM_SAMPLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def shuffles(loader: Any) -> bool:
    if not isinstance(loader, data.DataLoader):
        return False
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", loader.batch_sampler))
    return any(
        isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", False)
        for sampler in samplers
    )


def behind_loader(given: Any) -> Any:
    """The dataset of a loader that would only batch it in order, which we do more quickly."""
    if not isinstance(given, data.DataLoader) or given.num_workers or given.drop_last:
        return given
    backend = backend_named(type(given).__module__.partition(".")[0])
    plain = (
        type(given.batch_sampler) is data.BatchSampler
        and given.batch_sampler.sampler is given.sampler
        and type(given.sampler) is data.SequentialSampler
        and given.sampler.data_source is given.dataset
        and isinstance(given.dataset, (Iterable, data.Subset))
    )
    return given.dataset if plain and backend and backend.only_batches(given) else given
