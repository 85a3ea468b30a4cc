"""Lists whose graphs differ in their attributes or their types."""

import dgl
import pytest
import torch
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData

from captum_graph.attr import Saliency
from captum_graph.errors import InputError
from captum_graph.nn import embed
from helpers import FEATURES as D

FORTH, BACK = ("a", "to", "b"), ("b", "to", "a")
total = gnn.SimpleConv()
each_place = pytest.mark.parametrize("place", [1, 11])


def plain():
    return [Data(x=torch.rand(6, D), edge_index=torch.randint(6, (2, 9))) for _ in range(12)]


def on_dgl():
    graphs = [dgl.rand_graph(6, 9) for _ in range(12)]
    for graph in graphs:
        graph.ndata["feat"] = torch.rand(6, D)
    return graphs


def typed():
    graphs = [HeteroData() for _ in range(12)]
    for graph in graphs:
        graph["a"].x, graph["b"].x = torch.rand(2, 5, D)
        graph[FORTH].edge_index, graph[BACK].edge_index = torch.randint(5, (2, 2, 7))
    return graphs


def by_name(x, edge_index, batch, edge_weight=None, pos=None, charge=0):
    x = x + charge + (0 if pos is None else pos)
    return gnn.global_add_pool(total(x, edge_index, edge_weight), batch)


def by_graph(g):
    return by_name(g.x, g.edge_index, g.batch, g.edge_weight, g.pos, getattr(g, "charge", 0))


def summing(g, values, weight=None):
    g.ndata["h"] = values
    weight = g.edata.get("w", weight)
    g.edata["e"] = torch.ones(g.num_edges()) if weight is None else weight
    g.update_all(dgl.function.u_mul_e("h", "e", "m"), dgl.function.sum("m", "h"))
    return dgl.sum_nodes(g, "h") + getattr(g, "charge", 0)


def over_relations(g):
    sums = [
        total((g[key[0]].x, g[key[2]].x), store.edge_index, store.get("edge_weight"))
        for key, store in g.edge_items()
    ]
    return gnn.global_add_pool(sum(sums), g["a"].batch)


@each_place
@pytest.mark.parametrize("model", [by_name, by_graph])
@pytest.mark.parametrize(
    ("name", "default"), [("edge_weight", torch.ones(9)), ("pos", torch.zeros(6, 1)), ("charge", 0)]
)
def test_an_attribute_that_only_a_later_graph_has(name, default, model, place):
    graphs = plain()
    graphs[place][name] = default
    with pytest.raises(InputError, match=f"graph {place} has '{name}', which the first one lacks"):
        Saliency(model).attribute(graphs)


@each_place
@pytest.mark.parametrize("name", ["w", "weight", "charge"])
def test_the_same_on_dgl(name, place):
    graphs = on_dgl()
    if name == "charge":
        graphs[place].charge = 0
    else:
        graphs[place].edata[name] = torch.ones(9)
    with pytest.raises(InputError, match=f"graph {place} has '{name}', which the first one lacks"):
        Saliency(summing).attribute(graphs)


@each_place
def test_an_attribute_that_a_later_graph_lacks(place):
    def model(g):
        return gnn.global_add_pool(total(g.x, g.edge_index), g.batch) * g.charge[:, None]

    graphs = plain()
    for graph in graphs[:place]:
        graph.charge = torch.ones(1)
    with pytest.raises(InputError, match=f"graph {place} lacks 'charge', which the first one has"):
        Saliency(model).attribute(graphs)


@each_place
@pytest.mark.parametrize("model", [by_name, by_graph, summing])
def test_attributes_that_the_model_ignores_change_nothing(model, place):
    graphs = on_dgl() if model is summing else plain()
    expected = Saliency(model).attribute(graphs)
    graphs[0].title, graphs[place].y = "first", torch.ones(1)
    if model is summing:
        graphs[place].ndata["label"] = torch.ones(6)
    else:
        graphs[place].edge_attr = torch.ones(9, 2)
        graphs[3] = Batch.from_data_list([graphs[3]])
    assert_close(Saliency(model).attribute(graphs), expected)


@each_place
def test_weights_on_one_more_relation(place):
    graphs = typed()
    for graph in graphs:
        graph[FORTH].edge_weight = torch.rand(7)
    graphs[place][BACK].edge_weight = torch.rand(7)
    with pytest.raises(InputError, match=f"graph {place} has 'edge_weight'"):
        Saliency(over_relations).attribute(graphs)


@pytest.mark.parametrize("place", [0, 1, 11])
def test_a_relation_that_one_graph_lacks(place):
    graphs = typed()
    del graphs[place][BACK]
    before = [graph.metadata() for graph in graphs]
    with pytest.raises(InputError, match=r"\('b', 'to', 'a'\), which the first one"):
        Saliency(over_relations).attribute(graphs)
    assert [graph.metadata() for graph in graphs] == before


def test_embedding_refuses_features_that_it_would_drop():
    graphs = plain()
    graphs[10].edge_weight = torch.rand(9)
    with pytest.raises(InputError, match="graph 10 has 'edge_weight'"):
        embed(gnn.GCN(D, 4, 1), graphs)
