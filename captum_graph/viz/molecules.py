"""Molecules with their bonds and atoms coloured by score. Needs the ``chem`` extra."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_graph.datasets.molecules import parse
from captum_graph.errors import InputError
from captum_graph.viz._style import ColourScale, axes_or_new

_PIXELS = (900, 660)


def draw_molecule(
    molecule: Any,
    scores: Tensor | None = None,
    *,
    edge_index: Tensor | None = None,
    atom_scores: Tensor | None = None,
    title: str | None = None,
    ax: Any = None,
) -> Any:
    """Draw a molecule, with a colour bar, and return the Matplotlib axes.

    Args:
        molecule: A SMILES string or an RDKit molecule.
        scores: One per edge. A bond takes the mean of its directions.
        edge_index: The graph's edges, between RDKit's atom numbers. It can be left out for a
            graph from :func:`captum_graph.datasets.from_smiles`, but for no other.
        atom_scores: One per atom.

    Example:
        >>> draw_molecule("CCO", scores, edge_index=graph.edge_index).figure.savefig("ethanol.png")
    """
    from matplotlib.image import imread
    from rdkit.Chem.Draw import rdMolDraw2D

    parsed = parse(molecule) if isinstance(molecule, str) else molecule
    if parsed is None:
        raise InputError(f"RDKit cannot parse the SMILES {molecule!r}")
    bonds = {} if scores is None else _bond_scores(parsed, scores, edge_index)
    atoms = {} if atom_scores is None else dict(enumerate(atom_scores.flatten().tolist()))
    if atoms and len(atoms) != parsed.GetNumAtoms():
        raise InputError(f"there are {len(atoms)} atom_scores for {parsed.GetNumAtoms()} atoms")
    scale = ColourScale([*bonds.values(), *atoms.values()])
    drawer = rdMolDraw2D.MolDraw2DCairo(*_PIXELS)
    options = drawer.drawOptions()
    options.useBWAtomPalette()
    options.bondLineWidth, options.highlightBondWidthMultiplier = 3, 10
    rdMolDraw2D.PrepareAndDrawMolecule(
        drawer,
        parsed,
        highlightAtoms=list(atoms),
        highlightAtomColors={atom: scale(score) for atom, score in atoms.items()},
        highlightBonds=list(bonds),
        highlightBondColors={bond: scale(score) for bond, score in bonds.items()},
    )
    drawer.FinishDrawing()
    ax = axes_or_new(ax, title)
    ax.imshow(imread(io.BytesIO(drawer.GetDrawingText())))
    ax.set_axis_off()
    scale.add_legend(ax)
    return ax


def _bond_scores(molecule: Any, scores: Tensor, edge_index: Tensor | None) -> dict[int, float]:
    expected = 2 * molecule.GetNumBonds() if edge_index is None else len(edge_index[0])
    if scores.shape != (expected,):
        raise InputError(f"scores has shape {tuple(scores.shape)}, but there are {expected} edges")
    if edge_index is None:
        return dict(enumerate(scores.reshape(-1, 2).mean(1).tolist()))
    found: dict[int, list[float]] = {}
    for (first, second), score in zip(torch.stack(list(edge_index), 1).tolist(), scores.tolist()):
        if first == second:
            continue
        inside = max(first, second) < molecule.GetNumAtoms()
        bond = molecule.GetBondBetweenAtoms(first, second) if inside else None
        if bond is None:
            raise InputError(
                f"edge_index joins atoms {first} and {second}, which the molecule does not bond: "
                "pass the molecule that the graph was made from"
            )
        found.setdefault(bond.GetIdx(), []).append(score)
    return {bond: float(np.mean(values)) for bond, values in found.items()}
