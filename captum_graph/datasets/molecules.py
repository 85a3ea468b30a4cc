"""Molecules as graphs. Needs the ``chem`` extra."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import torch

from captum_graph._engine.tasks import check_choice
from captum_graph.backend import backend_called
from captum_graph.errors import CaptumGraphWarning, InputError

ELEMENTS = ("C", "N", "O", "S", "F", "Cl", "Br", "I", "P")
BOND_TYPES = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
ATOM_FEATURES = len(ELEMENTS) + 4
"""The element (or "other"), then aromaticity, hydrogens and charge."""

ATOM_CODES = (120, 3)
"""The values of each code: the atomic number less 1, and the chirality (none, CW, CCW)."""

BOND_CODES = (6, 3)
"""The bond's type (4 is left for self-loops, and 5 is any other), and its direction."""

_CHIRALITIES = {"CHI_TETRAHEDRAL_CW": 1, "CHI_TETRAHEDRAL_CCW": 2}
_DIRECTIONS = {"ENDUPRIGHT": 1, "ENDDOWNRIGHT": 2}


def parse(smiles: str) -> Any:
    """The RDKit molecule, or ``None``."""
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        return (
            Chem.MolFromSmiles(smiles.strip())
            if isinstance(smiles, str) and smiles.strip()
            else None
        )


def from_smiles(
    smiles: str | Iterable[str],
    backend: Literal["pyg", "dgl"] = "pyg",
    *,
    features: Literal["vectors", "codes"] = "vectors",
    invalid: Literal["raise", "none"] = "raise",
) -> Any:
    """A graph for one SMILES string, or a list of graphs for several.

    Nodes are RDKit's atoms, in order. Edges ``2 * b`` and ``2 * b + 1`` are the two directions of
    its bond ``b``. Features are ``x`` and ``edge_attr`` in PyG, and ``"feat"`` in DGL.

    Args:
        features: ``"vectors"`` are 13 numbers per atom and 4 per bond. ``"codes"`` are two integers
            for each, as ``GINEncoder`` and the pretrained models of Hu et al. (2020) take them.
        invalid: For strings that do not parse, ``"raise"`` an error that names them, or name them
            in a warning and leave ``None`` in their places, so that labels stay aligned.

    Example:
        >>> from_smiles("CCO").edge_index.tolist()
        [[0, 1, 1, 2], [1, 0, 2, 1]]
    """
    check_choice("features", features, _FEATURES)
    check_choice("invalid", invalid, ("raise", "none"))
    make, failures = backend_called(backend), []
    graphs: list[Any] = []
    for position, text in enumerate([smiles] if isinstance(smiles, str) else smiles):
        if (molecule := parse(text)) is None:
            failures.append(f"{position}: {text!r}")
        wanted = molecule is not None and (invalid == "none" or not failures)
        graphs.append(make.from_tensors(*_tensors(molecule, features)) if wanted else None)
    if failures:
        more = f", and {len(failures) - 20} more" if len(failures) > 20 else ""
        message = f"RDKit cannot parse the SMILES at {', '.join(failures[:20])}{more}"
        if invalid == "raise":
            raise InputError(message)
        warnings.warn(message, CaptumGraphWarning, stacklevel=2)
    return graphs[0] if isinstance(smiles, str) else graphs


def _atom_vector(atom: Any) -> list[float]:
    symbol = atom.GetSymbol()
    element = [symbol == known for known in ELEMENTS]
    others = [atom.GetIsAromatic(), atom.GetTotalNumHs() / 2, atom.GetFormalCharge()]
    return [*element, not any(element), *others]


def _bond_vector(bond: Any) -> list[float]:
    kind = bond.GetBondType().name
    return [kind == known for known in BOND_TYPES]


def _atom_codes(atom: Any) -> list[float]:
    element = (atom.GetAtomicNum() - 1) % ATOM_CODES[0]  # The wildcard has atomic number 0.
    return [element, _CHIRALITIES.get(atom.GetChiralTag().name, 0)]


def _bond_codes(bond: Any) -> list[float]:
    kind = bond.GetBondType().name
    code = BOND_TYPES.index(kind) if kind in BOND_TYPES else BOND_CODES[0] - 1
    return [code, _DIRECTIONS.get(bond.GetBondDir().name, 0)]


_FEATURES = {
    "vectors": (_atom_vector, _bond_vector, len(BOND_TYPES)),
    "codes": (_atom_codes, _bond_codes, len(BOND_CODES)),
}


def _tensors(molecule: Any, features: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    of_atom, of_bond, bond_width = _FEATURES[features]
    # By number, since RDKit's iterators are several times slower.
    atoms = map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms()))
    bonds = [molecule.GetBondWithIdx(number) for number in range(molecule.GetNumBonds())]
    ends = np.array([(b.GetBeginAtomIdx(), b.GetEndAtomIdx()) for b in bonds], np.int64)
    ends = ends.reshape(-1, 2)
    per_bond = np.array([of_bond(bond) for bond in bonds], float).reshape(-1, bond_width)
    dtype = torch.long if features == "codes" else torch.get_default_dtype()
    return (
        torch.from_numpy(np.stack([ends.reshape(-1), ends[:, ::-1].reshape(-1)])),
        torch.from_numpy(np.array([of_atom(atom) for atom in atoms], float)).to(dtype),
        torch.from_numpy(per_bond.repeat(2, axis=0)).to(dtype),
    )
