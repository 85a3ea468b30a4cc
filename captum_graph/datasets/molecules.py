"""Molecules as graphs. Needs the ``chem`` extra."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch

from captum_graph._engine.tasks import check_choice
from captum_graph.backend import backend_named
from captum_graph.errors import InputError

ELEMENTS = ("C", "N", "O", "S", "F", "Cl", "Br", "I", "P")
BOND_TYPES = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
ATOM_FEATURES = len(ELEMENTS) + 4
"""The element (or "other"), then aromaticity, hydrogens and charge."""

_PACKAGES = {"pyg": "torch_geometric", "dgl": "dgl"}


def parse(smiles: str) -> Any:
    """The RDKit molecule, or ``None``."""
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        return (
            Chem.MolFromSmiles(smiles.strip())
            if isinstance(smiles, str) and smiles.strip()
            else None
        )


def from_smiles(smiles: str | Iterable[str], backend: Literal["pyg", "dgl"] = "pyg") -> Any:
    """A graph for one SMILES string, or a list of graphs for several.

    Nodes are RDKit's atoms, in order. Edges ``2 * b`` and ``2 * b + 1`` are the two directions of
    its bond ``b``. Features are ``x`` and ``edge_attr`` in PyG, and ``"feat"`` in DGL.

    Raises:
        InputError: Naming the strings that do not parse.

    Example:
        >>> from_smiles("CCO").edge_index.tolist()
        [[0, 1, 1, 2], [1, 0, 2, 1]]
    """
    check_choice("backend", backend, _PACKAGES)
    if isinstance(smiles, str):
        return from_smiles([smiles], backend)[0]
    make, graphs, failures = backend_named(_PACKAGES[backend]), [], []
    assert make is not None
    for position, text in enumerate(smiles):
        molecule = parse(text)
        if molecule is None:
            failures.append(f"{position}: {text!r}")
        elif not failures:
            graphs.append(make.from_tensors(*_tensors(molecule)))
    if failures:
        more = f", and {len(failures) - 20} more" if len(failures) > 20 else ""
        raise InputError(f"RDKit cannot parse the SMILES at {', '.join(failures[:20])}{more}")
    return graphs


def _tensors(molecule: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    atoms = np.zeros((molecule.GetNumAtoms(), ATOM_FEATURES))
    for row, atom in zip(atoms, molecule.GetAtoms()):
        symbol = atom.GetSymbol()
        row[ELEMENTS.index(symbol) if symbol in ELEMENTS else len(ELEMENTS)] = 1
        row[-3:] = atom.GetIsAromatic(), atom.GetTotalNumHs() / 2, atom.GetFormalCharge()
    ends = np.zeros((molecule.GetNumBonds(), 2), dtype=np.int64)
    bonds = np.zeros((len(ends), len(BOND_TYPES)))
    for pair, row, bond in zip(ends, bonds, molecule.GetBonds()):
        pair[:] = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
        kind = str(bond.GetBondType())
        row[:] = [kind == known for known in BOND_TYPES]
    dtype = torch.get_default_dtype()
    return (
        torch.tensor(np.stack([ends.reshape(-1), ends[:, ::-1].reshape(-1)])),
        torch.tensor(atoms, dtype=dtype),
        torch.tensor(bonds.repeat(2, axis=0), dtype=dtype),
    )
