"""Saved explainers: safetensors with a format version, and a fingerprint of the model."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from captum_graph._files import write_atomically
from captum_graph.errors import InputError

FORMAT_VERSION = 1
_KEY = "captum_graph"


def fingerprint(weights: Iterable[Tensor]) -> set[str]:
    """A hash of each tensor's sorted values, which no renaming or transposing changes."""
    hashes = set()
    for tensor in weights:
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.any():
            values = tensor.detach().flatten().float().cpu().numpy() + 0.0  # No negative zeros.
            values.sort()
            hashes.add(hashlib.sha256(values.tobytes()).hexdigest()[:16])
    return hashes


def write(path: str | os.PathLike, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    metadata = {_KEY: json.dumps({"format": FORMAT_VERSION, **header})}
    content = safetensors.torch.save(
        {k: v.cpu().contiguous() for k, v in tensors.items()}, metadata
    )
    write_atomically(path, content)


def read(path: str | os.PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            version = header["format"]
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, error) from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this captum_graph reads {FORMAT_VERSION}: "
            "upgrade captum_graph"
        )
    return tensors, header


def damaged(path: str | os.PathLike, error: Exception) -> InputError:
    return InputError(f"{path} is truncated, damaged or not a saved explainer ({error!r})")
