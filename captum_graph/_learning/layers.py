"""Finds the layers whose outputs are node embeddings, and reads them during a pass."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.bounds import checked_indices
from captum_graph._engine.job import Job
from captum_graph._engine.reach import Ladder
from captum_graph._engine.runner import Runner, private_copy
from captum_graph.errors import InputError
from captum_graph.graph import Graph, join


@dataclass(frozen=True)
class Tap:
    """One call of one module, which gives a row for each node of one type."""

    module: nn.Module
    call: int
    node_type: int


@contextmanager
def listening(
    runner: Runner, modules: Sequence[nn.Module], heard: Callable[[nn.Module, int, Any], Any]
) -> Iterator[None]:
    """Report each module's outputs, with the number of its call. ``heard`` may replace them."""
    calls: Counter[tuple[nn.Module, int]] = Counter()

    def hook(module: nn.Module, _: Any, output: Any) -> Any:
        changed = heard(
            module, calls[module, runner.passes], output[0] if isinstance(output, tuple) else output
        )
        calls[module, runner.passes] += 1
        return (
            (changed, *output[1:]) if changed is not None and isinstance(output, tuple) else changed
        )

    with ExitStack() as stack:
        for module in dict.fromkeys(modules):
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(hook))
        yield


def rows_for(output: Any, graph: Graph, node_type: int) -> Tensor | None:
    """The part of a module's output that has a row per node of the type, if any."""
    if isinstance(output, Mapping):
        output = output.get(graph.schema.node_types[node_type])
    fits = isinstance(output, Tensor) and output.dim() > 1 and output.is_floating_point()
    return output if fits and len(output) == graph.node_counts[node_type] else None


def find_taps(job: Job, layer: nn.Module | None, most: int, optional: bool) -> list[Tap]:
    """For each node type: ``layer``, or else the last ``most`` message-passing layers.

    They are found on a probe graph, so that the choice cannot depend on the user's graphs.
    """
    if layer is not None and not isinstance(layer, nn.Module):
        raise InputError(f"layer must be a module of the model, not {type(layer).__name__}")
    try:
        found = _node_outputs(job, Ladder(job.sample, depth=4).graph)
    except Exception:  # The model is tied to its own graph.
        found = _node_outputs(job, job.sample)
    taps = []
    for node_type in range(len(job.sample.node_counts)):
        own = [(tap, width) for tap, width in found if tap.node_type == node_type]
        if layer is not None:
            taps += [tap for tap, _ in own if tap.module is layer][-1:]
            continue
        # One number per node is a pooling layer's score, not an embedding.
        wide = [tap for tap, width in own if width > 1] or [tap for tap, _ in own]
        passing = [tap for tap in wide if job.runner.backend.is_message_passing(tap.module)]
        taps += passing[-most:] or wide[-most:]
    # At node level an encoder's own output will do.
    if not taps and not (optional and layer is None):
        which = "no module of the model" if layer is None else "layer= is never called, or never"
        raise InputError(f"{which} returns a row per node: pass one that does as layer=")
    return taps


@torch.no_grad()
def _node_outputs(job: Job, graph: Graph) -> list[tuple[Tap, int]]:
    found = []

    def heard(module: nn.Module, call: int, output: Any) -> None:
        for node_type in range(len(graph.node_counts)):
            rows = rows_for(output, graph, node_type)
            if rows is not None and len(rows) > 0:
                found.append((Tap(module, call, node_type), rows[0].numel()))

    with listening(job.runner, job.runner.guard.modules, heard), checked_indices(graph.device):
        job.runner.call(private_copy(graph), any_link(job, graph))
    return found


def any_link(job: Job, graph: Graph) -> Tensor | None:
    return graph.ends.new_zeros(2, 1) if job.runner.level == "link" else None


@contextmanager
def tapping(runner: Runner, taps: Sequence[Tap], graph: Graph) -> Iterator[dict[Tap, Tensor]]:
    """The taps' rows, filled in by a pass on ``graph``. With gradients on, they get one."""
    rows: dict[Tap, Tensor] = {}
    gradients = torch.is_grad_enabled()

    def heard(module: nn.Module, call: int, output: Any) -> Any:
        for tap in taps:
            if tap.module is module and tap.call == call:
                found = rows_for(output, graph, tap.node_type)
                if found is None:
                    raise InputError(f"{type(module).__name__} does not return a row per node here")
                if not gradients:  # A copy, because an in-place activation may follow.
                    rows[tap] = found.flatten(1).clone()
                    continue
                rows[tap] = (
                    found.flatten(1)
                    if found.requires_grad
                    else found.flatten(1).detach().requires_grad_()
                )
                copy = rows[tap].view(found.shape).clone()
                name = graph.schema.node_types[tap.node_type]
                output = {**output, name: copy} if isinstance(output, Mapping) else copy
        return output

    with listening(runner, [tap.module for tap in taps], heard):
        yield rows


def stack_types(graph: Graph, parts: Sequence[tuple[int, Tensor]]) -> Tensor:
    """One ``[nodes, width]`` table from ``(node type, rows)`` pairs. Narrow types are padded."""
    tables = [
        join([rows for t, rows in parts if t == node_type] or [parts[0][1].new_zeros(count, 0)], 1)
        for node_type, count in enumerate(graph.node_counts)
    ]
    width = max(table.shape[1] for table in tables)
    return join([pad(table, width) for table in tables]).detach()


def pad(values: Tensor, width: int) -> Tensor:
    return values if values.shape[-1] == width else F.pad(values, (0, width - values.shape[-1]))
