"""The generators against NetworkX, and the codes of molecules."""

import networkx as nx
import pytest
import torch
from torch.testing import assert_close

from captum_graph.datasets import ba_2motifs, ba_shapes, from_smiles, tree_cycles
from captum_graph.errors import CaptumGraphWarning


def network(edge_index):
    return nx.Graph(edge_index.T.tolist())


@pytest.mark.parametrize(
    ("make", "motif", "copies", "nodes"),
    [(ba_shapes, nx.house_graph(), 80, 700), (tree_cycles, nx.cycle_graph(6), 60, 871)],
)
def test_the_truth_is_exactly_the_motifs(make, motif, copies, nodes):
    graph, labels, truth = make()
    assert graph.is_undirected() and graph.coalesce().num_edges == len(truth)
    graph = make().graph
    assert nx.is_connected(network(graph.edge_index)) and graph.num_nodes == nodes
    planted = network(graph.edge_index[:, truth])
    pieces = [planted.subgraph(piece) for piece in nx.connected_components(planted)]
    assert len(pieces) == copies and all(nx.is_isomorphic(piece, motif) for piece in pieces)
    assert sorted(planted) == labels.nonzero().flatten().tolist()
    assert_close(torch.stack(make("dgl").graph.edges()), graph.edge_index)
    assert not torch.equal(make(seed=1).graph.edge_index[:, :600], graph.edge_index[:, :600])


def test_a_house_nodes_class_is_its_place():
    graph, labels, truth = ba_shapes()
    houses = network(graph.edge_index[:, truth])
    places = {(houses.degree[n], nx.triangles(houses, n), int(labels[n])) for n in houses}
    assert places == {(3, 1, 1), (2, 0, 2), (2, 1, 3)}
    assert max(degree for _, degree in network(graph.edge_index).degree) > 35  # It has hubs.


def test_a_graphs_class_is_its_motif():
    for graph, label, truth in zip(*ba_2motifs(graphs=10), strict=True):
        motif = nx.house_graph() if label else nx.cycle_graph(5)
        assert nx.is_isomorphic(network(graph.edge_index[:, truth]), motif)
        assert nx.is_tree(network(graph.edge_index[:, ~truth])) and graph.num_nodes == 25


def test_codes():
    graph = from_smiles("F/C=C/[C@H](N)O", features="codes")
    assert graph.x.tolist() == [[8, 0], [5, 0], [5, 0], [5, 2], [6, 0], [7, 0]]
    assert graph.edge_attr[::2].tolist() == [[0, 1], [1, 0], [0, 1], [0, 0], [0, 0]]


def test_invalid_smiles_can_keep_their_places():
    with pytest.warns(CaptumGraphWarning, match="1: 'C1CC'"):
        graphs = from_smiles(["CC", "C1CC", "CCC"], invalid="none")
    assert [graph and graph.num_nodes for graph in graphs] == [2, None, 3]
