"""Molecules with their bonds and atoms coloured by score. Needs the ``chem`` extra."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captum_graph.datasets.molecules import parse
from captum_graph.errors import InputError
from captum_graph.viz._style import ColourScale, axes_or_new

_PIXELS = (900, 660)
_MOST_PICTURES = 200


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
        >>> draw_molecule("CCO", torch.rand(4)).figure.savefig("ethanol.png")
    """
    parsed = _parsed(molecule)
    bonds = {} if scores is None else _bond_scores(parsed, scores, edge_index)
    atoms = {} if atom_scores is None else dict(enumerate(atom_scores.flatten().tolist()))
    if atoms and len(atoms) != parsed.GetNumAtoms():
        raise InputError(f"there are {len(atoms)} atom_scores for {parsed.GetNumAtoms()} atoms")
    scale, ax = ColourScale([*bonds.values(), *atoms.values()]), axes_or_new(ax, title)
    _paint(parsed, bonds, atoms, scale, ax)
    if bonds or atoms:
        scale.add_legend(ax)
    return ax


def draw_molecule_grid(
    molecules: Sequence[Any],
    scores: Sequence[Tensor],
    tasks: Sequence[str] | None = None,
    *,
    edge_indices: Sequence[Tensor] | None = None,
    relative: bool = True,
    ax: Any = None,
) -> Any:
    """Draw a row per molecule and a column per task, and return the array of axes.

    Args:
        scores: Per molecule ``[tasks, E]``, as ``attribute(graphs, target="all")`` returns them.
        tasks: The columns' titles.
        edge_indices: Per molecule, as in :func:`draw_molecule`.
        relative: Scale each picture by its own largest score. Else all share one scale.
        ax: An array of axes to fill.

    Example:
        >>> axes = draw_molecule_grid(["CCO"], [torch.rand(2, 4)], ["toxic", "soluble"])
    """
    from matplotlib import pyplot

    stacks = [torch.atleast_2d(each) for each in scores]
    rows, columns = len(molecules), len(stacks[0]) if stacks else 0
    found = {len(each) for each in stacks} | ({columns} if tasks is None else {len(tasks)})
    if len(stacks) != rows or len(found) != 1 or not 0 < rows * columns <= _MOST_PICTURES:
        raise InputError(
            f"a grid needs 1 to {_MOST_PICTURES} pictures, and [tasks, E] scores per molecule, but "
            f"there are {rows} molecules, {len(stacks)} scores, and {sorted(found)} tasks"
        )
    parsed, cells = list(map(_parsed, molecules)), []
    indices: Sequence[Any] = edge_indices or [None] * rows
    for molecule, stack, edges in zip(parsed, stacks, indices, strict=True):
        for bonds in (_bond_scores(molecule, row, edges) for row in stack):
            unit = (max(map(abs, bonds.values()), default=0) if relative else 1) or 1
            cells.append({bond: score / unit for bond, score in bonds.items()})
    scale = ColourScale([score for cell in cells for score in cell.values()])
    if ax is None:
        size = (3 * columns + 1, 2.2 * rows + 0.4)
        ax = pyplot.subplots(rows, columns, figsize=size, layout="constrained")[1]
    if np.size(ax) != len(cells):
        raise InputError(f"ax holds {np.size(ax)} axes for {rows} by {columns} pictures")
    axes = np.reshape(ax, (rows, columns))
    for (row, column), cell in zip(np.ndindex(rows, columns), cells):
        title = None if row or tasks is None else str(tasks[column])
        _paint(parsed[row], cell, {}, scale, axes_or_new(axes[row, column], title))
    scale.add_legend(axes, "score, relative to each picture's largest" if relative else "score")
    return axes


def _parsed(molecule: Any) -> Any:
    parsed = parse(molecule) if isinstance(molecule, str) else molecule
    if parsed is None:
        raise InputError(f"RDKit cannot parse the SMILES {molecule!r}")
    return parsed


def _paint(
    molecule: Any, bonds: dict[int, float], atoms: dict[int, float], scale: ColourScale, ax: Any
) -> None:
    from matplotlib.image import imread
    from rdkit.Chem.Draw import rdMolDraw2D

    drawer = rdMolDraw2D.MolDraw2DCairo(*_PIXELS)
    options = drawer.drawOptions()
    options.useBWAtomPalette()
    options.bondLineWidth, options.highlightBondWidthMultiplier = 3, 10
    rdMolDraw2D.PrepareAndDrawMolecule(
        drawer,
        molecule,
        highlightAtoms=list(atoms),
        highlightAtomColors={atom: scale(score) for atom, score in atoms.items()},
        highlightBonds=list(bonds),
        highlightBondColors={bond: scale(score) for bond, score in bonds.items()},
    )
    drawer.FinishDrawing()
    ax.imshow(imread(io.BytesIO(drawer.GetDrawingText())))
    ax.set_axis_off()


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
