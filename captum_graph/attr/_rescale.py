"""DeepLIFT's multipliers, passed back through a recorded model.

A nonlinear step passes back its gradient at the midpoint of input and baseline. Whatever that
misses of its change is shared among the entries that act together, in proportion to their own
squared change. For one entry at a time, this is the rescale rule.

Sums and products between nonlinear steps form polynomials. Their gradient is averaged exactly over
the straight path, so the scores do not depend on the order in which a library multiplies.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_graph._replay.tape import Step, Tape, map_leaves
from captum_graph.attr._attention import attention
from captum_graph.errors import UnsupportedModelError
from captum_graph.masking.primitives import along
from captum_graph.masking.provenance import JOINS, MOVES

_SUMS = (MOVES | JOINS) | frozenset(
    """__rsub__ __setitem__ _spread add clone contiguous copy cumsum double embedding float
    getitem index_add index_copy index_put mean neg pad scatter scatter_add sub sum to type
    unflatten""".split()
)
_PRODUCTS = frozenset(
    """addcmul addmm aggregate bilinear bmm conv1d einsum linear matmul mm mul mv square
    weighted_sum""".split()
)
_ENTRY_BY_ENTRY = frozenset(
    """__rdiv__ abs celu clamp clamp_max clamp_min clip cos div elu erf exp expm1 gelu
    hardsigmoid hardswish hardtanh leaky_relu lerp log log1p log_sigmoid masked_fill
    maximum minimum mish nan_to_num pow prelu reciprocal relu relu6 rsqrt selu sigmoid
    sign silu sin softplus softsign sqrt tanh true_divide where""".split()
)
_ALONG_A_DIMENSION = frozenset(
    "amax amin log_softmax logsumexp max min prod softmax std var".split()
)
_ROW_BY_ROW = frozenset(
    """cosine_similarity glu group_norm gru_cell layer_norm linalg_vector_norm lstm_cell max_pool1d
    norm normalize rms_norm scaled_dot_product_attention""".split()
)
_SEQUENCE_BY_SEQUENCE = frozenset(["gru", "lstm", "multi_head_attention_forward"])


def multipliers(tape: Tape, point: Tensor, baseline: Tensor) -> Tensor:
    """How much of the summed output's change each unit of change in the input brings."""
    tape = tape.rewritten(_prepare)
    here, there = tape.trace(point), tape.trace(baseline)
    positions, weights = np.polynomial.legendre.leggauss(min((_degree(tape) + 1) // 2, 32))
    paths = [_on_path(tape, here, there, (1 + position) / 2) for position in positions]
    # One multiplier per point of the path, which a nonlinear step averages.
    found: list[dict[Step, Any]] = [
        {tape.output: torch.ones_like(here[tape.output])} for _ in paths
    ]

    def average(step: Step) -> Any:
        parts = [each.pop(step) for each in found]
        if isinstance(parts[0], dict):
            return {
                key: sum(w / 2 * part[key] for w, part in zip(weights, parts)) for key in parts[0]
            }
        return sum(float(weight) / 2 * part for weight, part in zip(weights, parts))

    for step in reversed(tape.steps):
        if step not in found[0]:
            continue
        if step.name == "getitem":
            for each in found:
                each.setdefault(step.args[0], {})[step.args[1]] = each.pop(step)
            continue
        if _is_polynomial(step):
            shares = [_pass_back(step, each.pop(step), at, at) for each, at in zip(found, paths)]
        else:
            pass_back = _pass_back_in_turn if step.func is attention else _pass_back
            shares = [pass_back(step, average(step), here, there)] * len(paths)
        for each, own in zip(found, shares):
            for source, share in own:
                each[source] = each[source] + share if source in each else share
    return average(tape.input) if tape.input in found[0] else torch.zeros_like(point)


def _prepare(step: Step) -> Step:
    """A detached tensor still changes, and a quotient is a product with a reciprocal."""
    if step.name == "detach":
        return step.args[0]
    if step.name in ("max", "min") and len(step.args) == 2 and not isinstance(step.args[1], int):
        return replace(step, func=getattr(torch, f"{step.name}imum"))
    divisor = step.args[-1]
    if step.name != "div" or step.kwargs or len(step.args) != 2:
        return step
    if not isinstance(divisor, Step):
        return replace(step, func=torch.mul, args=(step.args[0], 1 / divisor))
    inverse = replace(divisor, func=torch.reciprocal, args=(divisor,), kwargs={})
    return replace(step, func=torch.mul, args=(inverse, step.args[0]))


def _is_polynomial(step: Step) -> bool:
    name, args, kwargs = step.name, step.args, step.kwargs
    reduce = kwargs.get("reduce", args[4] if name == "scatter_reduce" and len(args) > 4 else None)
    if reduce is not None:
        return reduce in ("sum", "mean", "add")
    return name in _SUMS | _PRODUCTS or (name == "batch_norm" and not kwargs.get("training"))


def _degree(tape: Tape) -> int:
    degrees = {tape.input: 1}
    for step in tape.steps:
        combine = sum if step.name in _PRODUCTS else max
        own = [degrees[source] for source in step.sources()] * (2 if step.name == "square" else 1)
        degrees[step] = combine(own) if own and _is_polynomial(step) else 1
    return max(degrees.values())


def _on_path(tape: Tape, here: dict, there: dict, position: float) -> dict:
    """Every step's value, when the input and all nonlinear results move in a straight line."""

    def between(step: Step) -> Any:
        def blend(end: Any, start: Any) -> Any:
            moves = end is not None and end.is_floating_point()
            return start.lerp(end, position).nan_to_num() if moves else end

        if isinstance(here[step], Tensor):
            return blend(here[step], there[step])
        return tuple(map(blend, here[step], there[step]))

    return tape.trace(
        between(tape.input), lambda step: None if _is_polynomial(step) else between(step)
    )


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
        middle = _coarse(middle) if step.name == "scatter_reduce" else middle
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

        def change_of(key: int | None) -> Tensor:
            return _change(*(at[step] if key is None else at[step][key] for at in (here, there)))

        changes = [_change(here[s], there[s]).expand_as(m) for s, m in zip(sources, middles)]
        shares = [share.nan_to_num(0, 0, 0) for share in shares]
        missing: Any = sum(pool(part * change_of(key), key) for key, part in parts.items())
        missing = missing - sum(
            pool(s * c, source) for s, c, source in zip(shares, changes, sources)
        )
        room = sum(pool(change.square(), source) for change, source in zip(changes, sources))
        # Below this, a change is mostly rounding, and the gradient is the better slope.
        rate = torch.where(room > torch.finfo(missing.dtype).eps ** 1.4, missing / room, 0)
        shares = [s + spread(rate, source) * c for s, c, source in zip(shares, changes, sources)]
    return [(source, share.sum_to_size(source.shape)) for source, share in zip(sources, shares)]


def _coarse(values: Tensor) -> Tensor:
    """Without the last digits, so that rounding does not pick the largest of equal entries."""
    mantissa, exponent = values.frexp()
    unit = torch.finfo(values.dtype).eps ** 0.7
    return torch.ldexp((mantissa / unit).round() * unit, exponent)


def _change(value: Tensor, baseline: Tensor) -> Tensor:
    """The maximum of no edges is infinite, and counts as 0."""
    return value.nan_to_num(0, 0, 0) - baseline.nan_to_num(0, 0, 0)


def _grouping(step: Step) -> tuple[Callable, Callable] | None:
    """How to add values up by group, and spread them back; ``None`` for a polynomial.

    Both take the argument that the values are shaped like, or else ``None`` for the result, or its
    number among several.
    """
    name, args, kwargs = step.name, step.args, step.kwargs
    if _is_polynomial(step):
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
    if name in _ROW_BY_ROW and (step.dtype is None or step.shape[:1] == args[0].shape[:1]):
        return _by_slices(lambda _: 0)
    if name in _SEQUENCE_BY_SEQUENCE and len(args[0].shape) == 3:
        # An RNN's states never have the batch first. Attention's weights, its second result, do.
        first: tuple = (1,) if "attention" in name else (args[0], 0) if args[-1] else ()
        return _by_slices(lambda of: 0 if of in first else 1)
    raise UnsupportedModelError(
        f"DeepLift has no rule for {name}(), which the model applies to what is attributed. "
        "IntegratedGradients needs none"
    )


def _by_slices(axis_of: Callable[[Any], int]) -> tuple[Callable, Callable]:
    return (
        lambda v, of: v.movedim(axis_of(of), 0).unsqueeze(-1).flatten(1).sum(1),
        lambda v, of: along(v, axis_of(of), len(of.shape)),
    )
