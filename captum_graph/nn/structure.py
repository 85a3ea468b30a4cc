"""All that our modules ask of a graph library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from captum_graph._ragged import starts_of
from captum_graph._replay.product import DTYPES
from captum_graph.nn.top_k import rounding


class Structure(ABC):
    """The edges of a batch of graphs, in the form that one library's convolutions take.

    Attributes:
        batch: The graph of each node.
    """

    edge_index: Tensor
    batch: Tensor
    num_graphs: int

    gcn: ClassVar[type[nn.Module]]
    """Kipf and Welling's layer, from two widths. Its state is ``lin.weight`` and ``bias``."""

    gine: ClassVar[type[nn.Module]]
    """The GIN layer with edge features, from an MLP. Its state is ``nn.*`` and ``eps``."""

    @abstractmethod
    def convolve(self, layer: nn.Module, x: Tensor, *edge_features: Tensor) -> Tensor:
        """Call one of the library's layers."""

    @abstractmethod
    def subgraph(self, nodes: Tensor) -> Any:
        """The structure among ``nodes``, which come graph by graph, numbered in that order."""

    @abstractmethod
    def with_edges(self, edge_index: Tensor) -> Any:
        """The same nodes with other edges."""

    def read_out(self, x: Tensor, how: str) -> Tensor:
        """``"sum"``, ``"mean"`` or ``"max"`` over each graph's nodes."""
        counts = self.batch.bincount(minlength=self.num_graphs)
        if how == "max" and is_unwatched(x):
            return F.embedding_bag(self.batch.argsort(stable=True), x, starts_of(counts), mode=how)
        out = x.new_zeros(self.num_graphs, x.shape[1])
        if how == "max":
            index, fixed = self.batch[:, None].expand_as(x), x.detach()
            peak = out.scatter_reduce(0, index, fixed, "amax", include_self=False)[self.batch]
            # Nodes that tie share the gradient, whichever of them rounding has put ahead.
            tied = peak - fixed <= rounding(x.dtype) * peak.abs()
            x = torch.where(tied, peak + (x - fixed), x)
            return out.scatter_reduce(0, index, x, "amax", include_self=False)
        total = out.index_add(0, self.batch, x)
        return total if how == "sum" else total / counts.clamp(min=1)[:, None]


def is_unwatched(x: Tensor) -> bool:
    """Whether fused kernels may run. Masks and recordings need to see plain operations."""
    # Autocast, on any device, shows in the type of a product.
    return not has_torch_function((x,)) and (x[:0].T[:0] @ x[:0]).dtype in DTYPES


class GraphModule(nn.Module):
    """A module whose subclasses in a backend name their ``structure``, and define ``forward``."""

    structure: ClassVar[type[Structure]]

    def __init__(self) -> None:
        super().__init__()
        if not hasattr(self, "structure"):
            raise TypeError(
                f"import {type(self).__name__} from captum_graph_pyg or captum_graph_dgl: "
                "the class in captum_graph.nn has no convolutions"
            )
