"""Reductions over edges, weighted so that 0 deletes an edge and 1 leaves it alone.

Each rule has the signature of the torch operation that it replaces, after the state, and returns
``NotImplemented`` when that operation is not indexed by edges.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from captum_graph.errors import UnsupportedModelError
from captum_graph.masking.primitives import along, at_most_one, is_finite, once, weighted_sum
from captum_graph.masking.softmax import weighted_softmax
from captum_graph.masking.state import Kind, MaskState


def reduce_edges(
    state: MaskState,
    out: Tensor,
    dim: int,
    index: Tensor,
    ids: Tensor,
    source: Tensor,
    reduce: str = "sum",
    include_self: bool = True,
    spread: Tensor | None = None,
    overwrite: bool = False,
) -> Tensor:
    """Reduce the slices of ``source`` along ``dim`` into ``out``, by 1-D ``index`` and ``ids``.

    Args:
        spread: The index in the shape of ``source``, if that is at hand.
        overwrite: Whether a sum may be written into ``out``, which holds zeros.
    """
    if state.layer_depth == 0 and _is_message(state, source, dim):
        source = state.scale_messages(source, ids, dim)
    size, ndim = out.shape[dim], source.dim()
    if spread is None:
        spread = index if ndim == 1 else along(index, dim, ndim).expand_as(source)
    if state.weights is None:
        if reduce == "sum" and include_self:
            # A recording must not read `out` as a constant, since the sum is copied into it.
            return (torch.zeros_like(out) if overwrite else out).scatter_add(dim, spread, source)
        return out.scatter_reduce(dim, spread, source, reduce, include_self=include_self)
    if state.weights.requires_grad and not torch.is_grad_enabled():
        raise UnsupportedModelError(
            "the model aggregates over edges inside a custom autograd.Function, "
            "whose backward pass cannot reach a mask"
        )
    weights = state.weights_of(ids)
    if not source.is_floating_point():
        return _reduce_integers(state, out, dim, spread, source, weights, reduce, include_self)
    detached = state.noted(source, Kind.DETACHED)
    weights = weights if weights.dtype == source.dtype else weights.to(source.dtype)
    each = along(weights, dim, ndim)
    source = _sanitised(state, source, each)

    @once
    def count() -> Tensor:
        return along(weights.new_zeros(size).index_add(0, index, weights), dim, ndim)

    if reduce in ("sum", "mean"):
        from_zeros = state.noted(out, Kind.ZEROS)
        if overwrite and not has_torch_function_unary(out):  # No mode records or fuses the sum.
            total = out.scatter_add_(dim, spread, source * each)
        else:
            total = weighted_sum(source, dim, index, weights, size)
        if reduce == "mean" and include_self:
            return (out + total) / (count() + 1)
        if reduce == "mean":
            total = total / torch.where(count() > 1, count(), 1.0)
        if not include_self:
            return total + out * (1 - at_most_one(count()))

        presence = once(lambda: at_most_one(count()) if _may_fade(index, ids, size) else None)
        return state.note(total if from_zeros else out + total, Kind.TOTAL, presence)
    if reduce == "prod":
        factors = 1 + at_most_one(each) * (source - 1)
        value = out.scatter_reduce(dim, spread, factors, "prod", include_self=include_self)
    elif detached and reduce == "amax":
        # A softmax's stabiliser. In the log domain, the largest weighted exponential is 1.
        shifted = source + each.detach().log()
        value = out.scatter_reduce(dim, spread, shifted, "amax", include_self=include_self)
        if state.noted(out, Kind.ZEROS):
            return state.note(value.nan_to_num(neginf=0.0), Kind.PEAK)
        return state.note(torch.where(value == -torch.inf, out, value), Kind.PEAK)
    else:
        # A fading edge slides to the other extreme of its bin, where it cannot win.
        opposite, worst = ("amin", -torch.inf) if reduce == "amax" else ("amax", torch.inf)
        losing = torch.full_like(out, -worst).scatter_reduce(dim, spread, source, opposite)
        blend = torch.lerp(losing.index_select(dim, index), source, at_most_one(each))
        start = out if include_self else out.index_fill(dim, index, worst)
        value = start.scatter_reduce(dim, spread, blend, reduce)
    present = at_most_one(count())
    if state.noted(out, Kind.ZEROS):
        return state.note(value * present, Kind.PEAK)
    empty = torch.where(out.isfinite(), out, 0.0)
    faded = torch.lerp(empty, torch.where(value.isinf(), empty, value), present)
    return state.note(torch.where(out.isinf() & (present == 0), out, faded), Kind.PEAK)


def _sanitised(state: MaskState, source: Tensor, weights: Tensor) -> Tensor:
    # A recording must hold for any mask, so only a pass without gradients may look first.
    if state.sanitise and (torch.is_grad_enabled() or not is_finite(source)):
        return torch.where((weights == 0) & ~source.isfinite(), 0.0, source)
    return source


def _may_fade(index: Tensor, ids: Tensor, size: int) -> bool:
    """Self-loops that the model added keep every bin present, which saves the fading."""
    return bool(ids.new_ones(size).scatter_reduce_(0, index, ids, "amin").any())


def softmax(
    state: MaskState, logits: Tensor, index: Tensor, ids: Tensor, size: int
) -> Tensor | None:
    """``None`` leaves all that is unusual to the rules for a softmax's parts."""
    if state.weights is None or logits.dtype.itemsize < 4 or logits.numel() == 0:
        return None
    if state.weights.requires_grad and not torch.is_grad_enabled():
        return None
    weights, index, ndim = state.weights_of(ids).to(logits.dtype), index.long(), logits.dim()
    logits = _sanitised(state, logits, along(weights, 0, ndim))
    found = weighted_softmax(logits, weights, index, size)
    if not _may_fade(index, ids, size):
        return found
    present = at_most_one(weights.new_zeros(size).index_add(0, index, weights))
    return found * along(present.square().index_select(0, index), 0, ndim)


def _is_message(state: MaskState, source: Tensor, dim: int) -> bool:
    """Tell hand-written messages from degrees and the parts of a softmax."""
    return (
        source.is_floating_point()
        and (source.numel() > source.shape[dim] or id(source) in state.gathered)
        and not state.noted(source, Kind.EXPONENTIAL, Kind.DETACHED)
    )


def _reduce_integers(
    state: MaskState,
    out: Tensor,
    dim: int,
    spread: Tensor,
    source: Tensor,
    weights: Tensor,
    reduce: str,
    include_self: bool,
) -> Tensor:
    each = along(weights, dim, source.dim())
    if reduce == "sum":
        soft = out.to(weights.dtype).scatter_add(dim, spread, source * each)
        state.note(soft, Kind.TOTAL, lambda: at_most_one(soft))
        return state.note(soft.detach().round().to(out.dtype), Kind.COUNT, lambda: soft)
    kept = (weights > 0).nonzero().squeeze(1)
    spread, source = spread.index_select(dim, kept), source.index_select(dim, kept)
    return out.scatter_reduce(dim, spread, source, reduce, include_self=include_self)


def into_bins(
    state: MaskState, messages: Tensor, index: Tensor, ids: Tensor, size: int, how: str
) -> Tensor:
    out = messages.new_zeros(size, *messages.shape[1:])
    if index.numel() == 0:
        return out
    if out.is_floating_point():
        state.note(out, Kind.ZEROS)
    summing = how == "sum"
    return reduce_edges(state, out, 0, index.long(), ids, messages, how, summing, overwrite=summing)


def scatter_reduce(
    state: MaskState,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
    overwrite: bool = False,
) -> Any:
    if index not in state.provenance or 0 in (shape := index.shape):
        return NotImplemented
    dim %= len(shape)
    if src.shape != shape:
        src = src[tuple(slice(extent) for extent in shape)]
    line, ids = state.provenance.line(index, dim)
    across = [
        each for axis, each in enumerate(zip(shape, input.shape, index.stride())) if axis != dim
    ]
    repeated = all(own == whole for own, whole, _ in across) and (
        all(stride == 0 or own == 1 for own, _, stride in across)
        or torch.equal(index, along(line, dim, len(shape)).expand_as(index))
    )
    if repeated:
        # By an expanded int32 index, torch 2.13 gathers the wrong rows, and so wrong gradients.
        line, spread = (line, index) if index.dtype is torch.long else (line.long(), None)
        return reduce_edges(
            state, input, dim, line, ids, src, reduce, include_self, spread, overwrite
        )
    cells = torch.arange(input.numel(), device=index.device).view(input.shape)
    cells = cells.gather(dim, index.long())
    flat = (
        input.flatten(),
        0,
        cells.flatten(),
        state.provenance.ids(index).flatten(),
        src.flatten(),
    )
    return reduce_edges(state, *flat, reduce, include_self).view(input.shape)


def scatter(
    state: MaskState,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any = None,
    *,
    value: Any = None,
    reduce: str | None = None,
) -> Any:
    if reduce is None or index not in state.provenance:
        return NotImplemented
    if not isinstance(src, Tensor):
        src = input.new_full(index.shape, src if value is None else value)
    return scatter_reduce(state, input, dim, index, src, "sum" if reduce == "add" else "prod")


def index_reduce(
    state: MaskState,
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str = "sum",
    *,
    include_self: bool = True,
    alpha: float = 1,
    overwrite: bool = False,
) -> Any:
    if index not in state.provenance or index.numel() == 0:
        return NotImplemented
    source = source if alpha == 1 else source * alpha
    dim, ids = dim % input.dim(), state.provenance.ids(index)
    return reduce_edges(
        state, input, dim, index.long(), ids, source, reduce, include_self, overwrite=overwrite
    )


def bincount(
    state: MaskState, input: Tensor, weights: Tensor | None = None, minlength: int = 0
) -> Any:
    if input not in state.provenance or input.numel() == 0:
        return NotImplemented
    source = torch.ones_like(input) if weights is None else weights
    out = source.new_zeros(max(minlength, int(input.max()) + 1))
    return index_reduce(state, out, 0, input, source)


def index_put(
    state: MaskState, input: Tensor, indices: Any, values: Any, accumulate: bool = False
) -> Any:
    """Also ``input[indices] = values``, as when a model fills a dense adjacency matrix."""
    indices = tuple(indices) if isinstance(indices, (tuple, list)) else (indices,)
    followed = [index for index in indices if index in state.provenance]
    if not followed or not all(_is_vector_of_positions(index) for index in indices):
        return NotImplemented
    ids = state.provenance.ids(followed[0])
    if len(ids) == 0 or not (accumulate or input.is_floating_point() or input.dtype == torch.bool):
        return NotImplemented
    cells = indices[0].long()
    for extent, index in zip(input.shape[1:], indices[1:]):
        cells = cells * extent + index
    rows = input.flatten(0, len(indices) - 1)
    values = torch.as_tensor(values, dtype=input.dtype, device=input.device)
    values = values.expand(len(ids), *rows.shape[1:])
    if accumulate:
        return reduce_edges(state, rows, 0, cells, ids, values).view(input.shape)
    weights = at_most_one(state.weights_of(ids))
    if len(cells.unique()) < len(cells):
        # Of the edges that write one cell, the last that exists wins.
        turn = torch.arange(len(cells), device=cells.device) + len(cells) * (weights > 0)
        last = turn.new_zeros(len(rows)).scatter_reduce(0, cells, turn, "amax")
        wins = turn == last[cells]
        cells, ids, values, weights = cells[wins], ids[wins], values[wins], weights[wins]
    each = along(weights, 0, values.dim())
    if input.dtype == torch.bool:
        blend = torch.where(each > 0, values, rows[cells])
    else:
        blend = torch.lerp(rows[cells], state.scale_messages(values, ids), each.to(input.dtype))
    return rows.index_copy(0, cells, blend).view(input.shape)


def _is_vector_of_positions(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dim() == 1 and index.dtype != torch.bool
