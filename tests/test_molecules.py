"""SMILES to graphs, and pictures of them."""

import pytest
import torch

from captum_graph.datasets import from_smiles
from captum_graph.errors import InputError
from captum_graph.viz import draw_molecule

Chem = pytest.importorskip("rdkit.Chem")
ASPIRIN = "CC(=O)Oc1ccccc1C(=O)O"


def test_edges_follow_rdkits_bonds():
    graph, molecule = from_smiles(ASPIRIN), Chem.MolFromSmiles(ASPIRIN)
    for bond in molecule.GetBonds():
        ends, edge = [bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()], 2 * bond.GetIdx()
        assert graph.edge_index[:, edge : edge + 2].T.tolist() == [ends, ends[::-1]]
        assert graph.edge_attr[edge, 3] == bond.GetIsAromatic()
    assert graph.x[:, :3].sum(0).tolist() == [9, 0, 4]
    assert from_smiles("[Na+]").edge_index.shape == (2, 0)


def test_both_backends_hold_the_same_molecule():
    pytest.importorskip("dgl")
    graph, twin = from_smiles(ASPIRIN), from_smiles(f" {ASPIRIN}\r\n", "dgl")
    assert torch.equal(torch.stack(twin.edges()), graph.edge_index)
    assert torch.equal(twin.ndata["feat"], graph.x)


def test_strings_that_do_not_parse_are_named():
    with pytest.raises(InputError, match=r"1: 'C1CC', 3: ''"):
        from_smiles(["C", "C1CC", "N", ""])


def pixels(*args, **kwargs):
    from matplotlib.figure import Figure

    ax = draw_molecule(*args, ax=Figure().subplots(), title=r"$\costs$ 5", **kwargs)
    ax.figure.draw_without_rendering()
    return torch.from_numpy(ax.images[0].get_array().data)


def test_colours_land_on_the_scored_bonds():
    picture = pixels("CCCCCC", torch.tensor([1.0, 1, 0, 0, 0, 0, 0, 0, -1, -1]))
    warmth = (picture[..., 0] - picture[..., 2]).sum(0)
    assert len(warmth) / 2 < abs(int(warmth.argmax()) - int(warmth.argmin()))
    assert warmth.max() > 5 > -5 > warmth.min()


def test_any_edge_order_gives_the_same_picture():
    graph = from_smiles(ASPIRIN)
    scores, order = torch.randn(graph.num_edges), torch.randperm(graph.num_edges)
    shuffled = pixels(ASPIRIN, scores[order], edge_index=graph.edge_index[:, order])
    assert torch.equal(shuffled, pixels(ASPIRIN, scores))
    with pytest.raises(InputError, match="does not bond"):
        pixels("C" * 13, scores, edge_index=graph.edge_index)
    with pytest.raises(InputError, match="26 edges"):
        pixels(ASPIRIN, scores[1:])
