"""The little that PyG's layers need beside the masks on torch's scatters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import EdgePooling, MessagePassing, aggr, conv
from torch_geometric.nn.pool.select import SelectTopK
from torch_geometric.utils import _unbatch, coalesce, softmax

from captum_graph.backend import wrapping
from captum_graph.masking import EdgeMasks
from captum_graph.masking.primitives import unfollowed


def overrides(module: nn.Module) -> dict[str, Any]:
    """Bypass caches, which would ignore deletion, and masks that PyG's explainers left behind."""
    if not isinstance(module, MessagePassing):
        return {}
    attributes = vars(module)
    found: dict[str, Any] = {
        name: None
        for name, value in attributes.items()
        if value is not None and name.startswith("_cached_")
    }
    found |= {name: False for name in ("cached", "_explain") if attributes.get(name)}
    return found


def selection(module: nn.Module, args: tuple, output: Any) -> tuple[Tensor, Tensor] | None:
    """PyG returns only the kept nodes' scores, so its formula is applied to them all."""
    if not isinstance(module, SelectTopK):
        return None
    logits = (args[0].view(len(args[0]), -1) * module.weight).sum(1)
    if module.min_score is None:
        return output.node_index, module.act(logits / module.weight.norm())
    batch = args[1] if len(args) > 1 else None
    batch = torch.zeros_like(logits, dtype=torch.long) if batch is None else batch
    return output.node_index, softmax(logits, batch)


def _softmax(
    masks: EdgeMasks,
    original: Callable,
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    if index is not None and index in masks.provenance and ptr is None and num_nodes is not None:
        by_rows = dim % src.dim() == 0 and index.shape == src.shape[:1]
        ids = masks.provenance.ids(index)
        if by_rows and (whole := masks.quick_softmax(src, index, ids, num_nodes)) is not None:
            return whole
    return original(src, index, ptr, num_nodes, dim)


def _stored_degree(
    masks: EdgeMasks, original: Callable, index: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """``unbatch_edge_index`` splits the edges by their count, to which masked ones belong."""
    return original(unfollowed(index), *args, **kwargs)


_WRAPPERS: dict[tuple[Any, str], Callable] = {(_unbatch, "degree"): _stored_degree} | {
    (module, "softmax"): _softmax
    for module in (aggr.basic, conv.gat_conv, conv.gatv2_conv, conv.hgt_conv, conv.transformer_conv)
}


@contextmanager
def masking(masks: EdgeMasks, modules: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(wrapping(_WRAPPERS, masks))
        for module in modules:
            if masks.scales is not None and isinstance(module, MessagePassing):
                _scale_messages(module, masks, stack)
            elif isinstance(module, EdgePooling):
                vars(module)["_merge_edges"] = _contract_existing_edges(module, masks)
                stack.callback(vars(module).pop, "_merge_edges")
        yield


def _scale_messages(layer: MessagePassing, masks: EdgeMasks, stack: ExitStack) -> None:
    """Multiply what ``message`` returns by the mask, where PyG's own explainers do."""
    edges: list[Any] = []

    def enter(_: Any, inputs: tuple) -> None:
        edges.append(inputs[0])
        masks.layer_depth += 1

    def leave(*_: Any) -> None:
        edges.pop()
        masks.layer_depth -= 1

    def scale(_: Any, __: Any, messages: Tensor) -> Tensor:
        index = edges[-1] if edges[-1].layout == torch.strided else edges[-1].to_sparse().indices()
        return masks.scale_messages(messages, masks.provenance.ids(index)[1], layer.node_dim)

    for handle in (
        layer.register_propagate_forward_pre_hook(enter),
        layer.register_propagate_forward_hook(leave),
        layer.register_edge_update_forward_pre_hook(enter),
        layer.register_edge_update_forward_hook(leave),
        layer.register_message_forward_hook(scale),
    ):
        stack.enter_context(handle)


def _contract_existing_edges(pool: EdgePooling, masks: EdgeMasks) -> Any:
    """EdgePooling picks edges in a Python loop, where a deleted one must not be on offer."""

    def merge(x: Tensor, edge_index: Tensor, batch: Tensor, score: Tensor) -> Any:
        exists = masks.weights_of(masks.provenance.ids(edge_index)[1]) > 0
        contract = type(pool)._merge_edges
        x, _, batch, info = contract(pool, x, edge_index[:, exists], batch, score[exists])
        merged = coalesce(info.cluster[edge_index], num_nodes=len(x))
        return x, merged, batch, info._replace(edge_index=edge_index)

    return merge
