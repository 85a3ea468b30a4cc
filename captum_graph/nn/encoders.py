"""The encoders of the TAGE paper."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from captum_graph._engine.tasks import check_choice, check_positive
from captum_graph.datasets.molecules import ATOM_CODES, BOND_CODES
from captum_graph.errors import InputError
from captum_graph.nn.structure import GraphModule, Structure


class GCNEncoder(GraphModule):
    """GCN layers with ReLU between them. It returns a row per node.

    Example:
        >>> from captum_graph_pyg import GCNEncoder
        >>> z = GCNEncoder(13, 32, 2)(graph.x, graph.edge_index)
    """

    def __init__(self, in_channels: int, hidden_channels: int, num_layers: int = 2) -> None:
        super().__init__()
        check_positive("in_channels", in_channels)
        check_positive("hidden_channels", hidden_channels)
        check_positive("num_layers", num_layers)
        self.num_layers, widths = num_layers, [in_channels, *[hidden_channels] * num_layers]
        self.convs = nn.ModuleList(self.structure.gcn(*pair) for pair in pairwise(widths))

    def _encode(self, x: Tensor, graphs: Structure) -> Tensor:
        for depth, conv in enumerate(self.convs):
            x = graphs.convolve(conv, x.relu() if depth else x)
        return x


class GINEncoder(GraphModule):
    """A GIN on embedded atoms and bonds, after Hu et al. (2020). It returns a row per graph.

    Its inputs are integer codes, as ``from_smiles(smiles, features="codes")`` makes them.
    ``embed_nodes`` takes the same arguments as the module, and returns a row per node.

    Args:
        atom_codes: How many values each column of the node features has. ``bond_codes`` likewise.
        readout: ``"mean"``, ``"sum"`` or ``"max"``.

    Example:
        >>> from captum_graph.datasets import from_smiles
        >>> from captum_graph_pyg import GINEncoder
        >>> ethanol = from_smiles("CCO", features="codes")
        >>> GINEncoder(64, 3)(ethanol.x, ethanol.edge_index, ethanol.edge_attr).shape
        torch.Size([1, 64])
    """

    def __init__(
        self,
        hidden_channels: int = 300,
        num_layers: int = 5,
        *,
        atom_codes: Sequence[int] = ATOM_CODES,
        bond_codes: Sequence[int] = BOND_CODES,
        readout: Literal["mean", "sum", "max"] = "mean",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_positive("hidden_channels", hidden_channels)
        check_positive("num_layers", num_layers)
        check_choice("readout", readout, ("mean", "sum", "max"))
        self.num_layers, self.readout, self.dropout = num_layers, readout, dropout
        width, layers = hidden_channels, range(num_layers)
        self.atoms = _Codes("atom", atom_codes, width)
        self.bonds = nn.ModuleList(_Codes("bond", bond_codes, width) for _ in layers)
        self.convs = nn.ModuleList(
            self.structure.gine(
                nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            )
            for _ in layers
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in layers)

    def _embed_nodes(self, atoms: Tensor, bonds: Tensor | None, graphs: Structure) -> Tensor:
        x = self.atoms(atoms)
        for depth, (embed, conv, norm) in enumerate(zip(self.bonds, self.convs, self.norms)):
            x = F.dropout(x.relu(), self.dropout, self.training) if depth else x
            x = norm(graphs.convolve(conv, x, embed(bonds)))
        return x

    def _encode(self, atoms: Tensor, bonds: Tensor | None, graphs: Structure) -> Tensor:
        return graphs.read_out(self._embed_nodes(atoms, bonds, graphs), self.readout)


class _Codes(nn.Module):
    """The sum of an embedding of each column."""

    def __init__(self, kind: str, sizes: Sequence[int], width: int) -> None:
        super().__init__()
        check_positive(f"the number of {kind}_codes", len(sizes))
        self.kind = kind
        self.tables = nn.ModuleList()
        for size in sizes:
            table = nn.Embedding(size, width)
            nn.init.xavier_uniform_(table.weight)
            self.tables.append(table)

    def forward(self, codes: Tensor | None) -> Tensor:
        codes = codes[:, None] if codes is not None and codes.dim() == 1 else codes
        if codes is None or codes.is_floating_point() or codes.shape[1:] != (len(self.tables),):
            found = "none" if codes is None else f"{codes.dtype} of shape {list(codes.shape)}"
            raise InputError(
                f"GINEncoder needs {len(self.tables)} integer codes per {self.kind}, but got "
                f'{found}: make the graphs with from_smiles(smiles, features="codes"), or set '
                f"{self.kind}_codes="
            )
        first, *others = (table(codes[:, column]) for column, table in enumerate(self.tables))
        return sum(others, first)
