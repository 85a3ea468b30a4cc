"""DeepLIFT's multipliers, passed back through a recorded model.

Each step passes back its gradient at the midpoint of input and baseline. That is exact for sums
and for products of two factors. For a nonlinear step, whatever this misses of the change is then
shared among the entries that act together, in proportion to their own squared change. For one
entry at a time, that is the rescale rule.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from captum_graph._replay.tape import Step, Tape, map_leaves
from captum_graph.attr._attention import attention
from captum_graph.errors import UnsupportedModelError
from captum_graph.masking.provenance import JOINS, MOVES

_AT_MOST_BILINEAR = (MOVES | JOINS) | set(
    """__rsub__ __setitem__ _spread add addmm bmm clone contiguous copy cumsum double float
    getitem index_add index_copy index_put linear matmul mean mm mul mv neg pad scatter
    scatter_add square sub sum to type unflatten weighted_sum""".split()
)
_ENTRY_BY_ENTRY = frozenset(
    """__rdiv__ abs celu clamp clamp_max clamp_min clip cos div elu erf exp expm1 gelu
    hardsigmoid hardswish hardtanh leaky_relu lerp log log1p log_sigmoid masked_fill
    maximum minimum mish nan_to_num pow prelu reciprocal relu relu6 rsqrt selu sigmoid
    silu sin softplus softsign sqrt tanh true_divide where""".split()
)
_ALONG_A_DIMENSION = frozenset(
    ["amax", "amin", "log_softmax", "logsumexp", "max", "min", "softmax"]
)
_ROW_BY_ROW = frozenset(["gru_cell", "layer_norm", "linalg_vector_norm", "norm", "normalize"])


def multipliers(tape: Tape, point: Tensor, baseline: Tensor) -> Tensor:
    """How much of the summed output's change each unit of change in the input brings."""
    here, there = tape.trace(point), tape.trace(baseline)
    found: dict[Step, Any] = {tape.output: torch.ones_like(here[tape.output])}
    for step in reversed(tape.steps):
        if step not in found or step.name == "detach":
            continue
        multiplier = found.pop(step)
        if step.name == "getitem":
            found.setdefault(step.args[0], {})[step.args[1]] = multiplier
            continue
        pass_back = _pass_back_in_turn if step.func is attention else _pass_back
        for source, share in pass_back(step, multiplier, here, there):
            found[source] = found[source] + share if source in found else share
    return found.get(tape.input, torch.zeros_like(here[tape.input]))


def _pass_back_in_turn(
    step: Step, multiplier: Any, here: dict, there: dict
) -> list[tuple[Step, Tensor]]:
    """Move one of two arguments at a time, with the other held at each of its ends."""
    shares = []
    for moving, held in (step.args[:2], step.args[1::-1]):
        for ends in (here, there) if isinstance(moving, Step) else ():
            args = tuple(ends.get(held, held) if arg is held else arg for arg in step.args)
            part = replace(step, args=args)
            values = [
                {moving: at[moving], part: step.func(*(at[a] if a is moving else a for a in args))}
                for at in (here, there)
            ]
            shares += _pass_back(part, multiplier / 2, *values)
    return shares


def _pass_back(step: Step, multiplier: Any, here: dict, there: dict) -> list[tuple[Step, Tensor]]:
    grouping = _grouping(step)
    sources: list[Step] = []
    middles: list[Tensor] = []

    def midpoint(leaf: Any) -> Any:
        if not isinstance(leaf, Step) or not here[leaf].is_floating_point():
            return here[leaf] if isinstance(leaf, Step) else leaf
        middle = (here[leaf] + there[leaf]) / 2
        sources.append(leaf)
        middles.append(
            (middle.expand(step.shape) if step.name in _ENTRY_BY_ENTRY else middle).requires_grad_()
        )
        return middles[-1]

    with torch.enable_grad():
        args, kwargs = map_leaves(midpoint, (step.args, step.kwargs))
        result = step.func(*args, **kwargs)
        parts = multiplier if isinstance(multiplier, dict) else {None: multiplier}
        results = [result if key is None else result[key] for key in parts]
    if not middles or not all(each.requires_grad for each in results):
        return []
    shares = list(
        torch.autograd.grad(results, middles, list(parts.values()), materialize_grads=True)
    )
    if grouping is not None:
        pool, spread = grouping
        key, multiplier = next(iter(parts.items()))
        ends = [values[step] if key is None else values[step][key] for values in (here, there)]
        changes = [_change(here[s], there[s]).expand_as(m) for s, m in zip(sources, middles)]
        shares = [share.nan_to_num(0, 0, 0) for share in shares]
        missing = pool(multiplier * _change(*ends), None)
        missing = missing - sum(
            pool(s * c, source) for s, c, source in zip(shares, changes, sources)
        )
        room = sum(pool(change.square(), source) for change, source in zip(changes, sources))
        # Below this, a change is mostly rounding, and the gradient is the better slope.
        rate = torch.where(room > torch.finfo(missing.dtype).eps ** 1.4, missing / room, 0)
        shares = [s + spread(rate, source) * c for s, c, source in zip(shares, changes, sources)]
    return [(source, share.sum_to_size(source.shape)) for source, share in zip(sources, shares)]


def _change(value: Tensor, baseline: Tensor) -> Tensor:
    """The maximum of no edges is infinite, and counts as 0."""
    return value.nan_to_num(0, 0, 0) - baseline.nan_to_num(0, 0, 0)


def _grouping(step: Step) -> tuple[Callable, Callable] | None:
    """How to add values up by group, and spread them back; ``None`` if the midpoint is exact.

    Both take the argument that the values are shaped like, or ``None`` for the result.
    """
    name, args, kwargs = step.name, step.args, step.kwargs
    reduce = kwargs.get("reduce", args[4] if name == "scatter_reduce" and len(args) > 4 else None)
    if (
        (name in _AT_MOST_BILINEAR and reduce is None)
        or reduce in ("sum", "mean", "add")
        or (name == "batch_norm" and not kwargs.get("training"))
        or (name == "einsum" and len(step.sources()) <= 2)
    ):
        return None
    if name in _ENTRY_BY_ENTRY:
        return (lambda values, _: values), (lambda values, _: values)
    if step.func is attention:
        bins = (args[3], *step.shape[1:])
        return lambda v, _: v.new_zeros(bins).scatter_add(0, args[2], v), lambda v, _: v.gather(
            0, args[2]
        )
    if name == "scatter_reduce":
        dim, index, size = args[1], args[2], step.shape
        return (
            lambda v, of: v.new_zeros(size).scatter_add(dim, index, v) if of is args[3] else v,
            lambda v, of: v.gather(dim, index) if of is args[3] else v,
        )
    dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
    if name in _ALONG_A_DIMENSION and isinstance(dim, int):
        rank = len(args[0].shape)
        return (
            lambda v, _: v.sum(dim, keepdim=True) if v.dim() == rank else v.unsqueeze(dim),
            lambda v, _: v,
        )
    if name in _ALONG_A_DIMENSION and dim is None:
        return (lambda values, _: values.sum()), (lambda values, _: values)
    if name in _ROW_BY_ROW and step.shape[:1] == args[0].shape[:1]:
        return (
            lambda v, _: v.unsqueeze(-1).flatten(1).sum(1),
            lambda v, of: v.view(-1, *[1] * (len(of.shape) - 1)),
        )
    raise UnsupportedModelError(
        f"DeepLift has no rule for {name}(), which the model applies to what is attributed. "
        "IntegratedGradients needs none"
    )
