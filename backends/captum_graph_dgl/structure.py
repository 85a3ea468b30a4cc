"""A DGL graph index that knows which input edge each of its edges came from."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from dgl import DGLError
from dgl.heterograph_index import HeteroGraphIndex, _CAPI_DGLHeteroEdges
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from captum_graph.masking import EdgeMasks


def ends_of(index: Any, relation: int) -> tuple[Tensor, Tensor]:
    """Sources and destinations, in order of edge id. DGL's own method takes four times as long."""
    try:
        arrays = _CAPI_DGLHeteroEdges(index, relation, "eid")
    except DGLError:  # It is kept by rows or by columns alone.
        source, target, ids = HeteroGraphIndex.edges(index, relation)
        order = ids.argsort()
        return source[order], target[order]
    return from_dlpack(arrays(0).to_dlpack()), from_dlpack(arrays(1).to_dlpack())


class FollowedIndex(HeteroGraphIndex):
    """Hands out followed edges and masked degrees, and passes its ids on to derived graphs."""

    masks: EdgeMasks
    ids: Sequence[Tensor]
    """Per relation, the id of each edge."""
    _ends: dict[int, tuple[Tensor, Tensor]]
    _degrees: dict[tuple[int, int, torch.dtype], Tensor]

    @classmethod
    def adopt(cls, index: Any, masks: EdgeMasks, ids: Sequence[Tensor]) -> Any:
        """DGL makes its indices in C, so an index becomes ours by changing its class."""
        index.__class__ = cls
        index.masks, index.ids, index._ends, index._degrees = masks, ids, {}, {}
        return index

    def _derived(self, index: Any, ids: Sequence[Tensor] | None = None) -> Any:
        return self.adopt(index, self.masks, self.ids if ids is None else ids)

    def ends(self, relation: int) -> tuple[Tensor, Tensor]:
        if relation not in self._ends:
            source, target = ends_of(self, relation)
            self._ends[relation] = source.long(), target.long()
        return self._ends[relation]

    def end_counts(self, relation: int) -> list[int]:
        return [self.num_nodes(node_type) for node_type in self.metagraph.find_edge(relation)]

    def _followed(self, relation: int, found: tuple[Tensor, Tensor, Tensor]) -> Any:
        ids = self.ids[relation][found[2].long()]
        return tuple(self.masks.provenance.track(part, ids) for part in found)

    def edges(self, etype: int, order: str | None = None) -> Any:
        return self._followed(etype, super().edges(etype, order))

    def find_edges(self, etype: int, eid: Tensor) -> Any:
        return self._followed(etype, super().find_edges(etype, eid))

    def in_edges(self, etype: int, v: Tensor) -> Any:
        return self._followed(etype, super().in_edges(etype, v))

    def out_edges(self, etype: int, v: Tensor) -> Any:
        return self._followed(etype, super().out_edges(etype, v))

    def degrees(self, relation: int, end: int, dtype: torch.dtype) -> Tensor:
        """Of all the sources (``end`` 0) or destinations. The result must not be written to."""
        if (key := (relation, end, dtype)) not in self._degrees:
            index, size = self.ends(relation)[end], self.end_counts(relation)[end]
            ones = torch.ones_like(index, dtype=dtype)
            self._degrees[key] = self.masks.reduce(ones, index, self.ids[relation], size, "sum")
        return self._degrees[key]

    def in_degrees(self, etype: int, v: Tensor) -> Tensor:
        return self.degrees(etype, 1, v.dtype)[v.long()]

    def out_degrees(self, etype: int, v: Tensor) -> Tensor:
        return self.degrees(etype, 0, v.dtype)[v.long()]

    def adjacency_matrix(self, etype: int, transpose: bool, ctx: Any) -> Any:
        step = -1 if transpose else 1
        index = torch.stack(self.edges(etype, "eid")[:2][::step]).long().to(ctx)
        ones, shape = torch.ones(index.shape[1], device=ctx), self.end_counts(etype)[::step]
        return torch.sparse_coo_tensor(index, ones, shape, check_invariants=False), None

    def get_relation_graph(self, etype: int) -> Any:
        return self._derived(super().get_relation_graph(etype), [self.ids[etype]])

    def reverse(self) -> Any:
        return self._derived(super().reverse())

    def asbits(self, bits: int) -> Any:
        return self._derived(super().asbits(bits))

    def copy_to(self, ctx: Any) -> Any:
        return self._derived(super().copy_to(ctx))

    def formats(self, formats: Any = None) -> Any:
        result = super().formats(formats)
        return result if formats is None else self._derived(result)

    def node_subgraph(self, *args: Any, **kwargs: Any) -> Any:
        return self._subgraph(super().node_subgraph(*args, **kwargs))

    def edge_subgraph(self, *args: Any, **kwargs: Any) -> Any:
        return self._subgraph(super().edge_subgraph(*args, **kwargs))

    def _subgraph(self, found: Any) -> Any:
        edges = found.induced_edges
        ids = [old[kept.long()] for old, kept in zip(self.ids, edges)]
        return SimpleNamespace(
            graph=self._derived(found.graph, ids),
            induced_nodes=found.induced_nodes,
            induced_edges=edges,
        )


def ids_of(index: Any, device: torch.device) -> Sequence[Tensor]:
    """The ids of any graph index: zeros if the model made it from nothing."""
    if isinstance(index, FollowedIndex):
        return index.ids
    counts = (index.num_edges(relation) for relation in range(index.number_of_etypes()))
    return [torch.zeros(count, dtype=torch.long, device=device) for count in counts]
