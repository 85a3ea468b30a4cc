"""Lists, in-memory datasets and loaders give what reading one graph at a time gives."""

import dgl
import pytest
import torch
import torch_geometric.nn as gnn
from dgl.dataloading import GraphDataLoader
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.data import Subset
from torch_geometric.data import Batch, Data, InMemoryDataset
from torch_geometric.loader import DataLoader

from captum_graph._engine import sizing, validation
from captum_graph.attr import Saliency
from captum_graph.errors import InputError
from helpers import FEATURES as D

total = gnn.SimpleConv()


class Stored(InMemoryDataset):
    def __init__(self, graphs, transform=None):
        super().__init__(transform=transform)
        self.data, self.slices = self.collate(graphs)


class Doubling(Stored):
    def get(self, number):
        return doubled(super().get(number))


def doubled(graph):
    return graph.update({"x": 2 * graph.x})


def model(x, edge_index, edge_attr, batch):
    return gnn.global_add_pool(total(x, edge_index, edge_attr).tanh(), batch)


def dgl_model(g):
    g.update_all(dgl.function.u_mul_e("feat", "w", "m"), dgl.function.sum("m", "h"))
    return dgl.ops.segment_reduce(g.batch_num_nodes(), g.ndata["h"].tanh())


def make(sizes=((5, 7), (3, 0), (9, 12)) * 4):
    return [
        Data(torch.rand(n, D), torch.randint(n, (2, e)), torch.rand(e), y=torch.ones(1), name="a")
        for n, e in sizes
    ]


def on_dgl(graph):
    twin = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_nodes)
    twin.ndata["feat"], twin.edata["w"] = graph.x, graph.edge_attr
    return twin


def gradients(graph):
    mask = torch.ones(graph.num_edges, requires_grad=True)
    output = model(graph.x, graph.edge_index.long(), graph.edge_attr * mask, None)
    return torch.autograd.grad(output[0, 0], mask)[0].abs()


def explain(graphs, on=model):
    return Saliency(on, undirected=False).attribute(graphs, 0)


def only_of_one(graphs):
    (graph,) = graphs
    return graph


def backwards(graphs):
    return Subset(graphs, range(len(graphs))[::-1])


SHELVED = {
    "list": lambda graphs: graphs,
    "pairs": lambda graphs: [(graph, 1) for graph in graphs],
    "subset": lambda graphs: backwards(graphs[::-1]),
    "stored": Stored,
    "indexed": lambda graphs: Stored(graphs[::-1] * 2)[list(range(len(graphs)))[::-1]],
    "nested subsets": lambda graphs: backwards(backwards(Stored(graphs))),
    "loader": lambda graphs: DataLoader(Stored(graphs), batch_size=5),
    "dgl": lambda graphs: list(map(on_dgl, graphs)),
    "dgl loader": lambda graphs: GraphDataLoader(list(map(on_dgl, graphs)), batch_size=5),
}


@pytest.mark.parametrize("form", SHELVED)
@settings(max_examples=10)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 12)), min_size=7, max_size=30),
    elements=st.sampled_from([2**9, 2**21]),
)
def test_scores_equal_autograd_without_reading_each_graph(form, sizes, elements):
    graphs = make([(6, 9), *sizes])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizing, "_CPU_CHUNK_ELEMENTS", elements)
        patch.setattr(validation, "union", only_of_one)
        scores = explain(SHELVED[form](graphs), dgl_model if "dgl" in form else model)
    assert_close(scores, list(map(gradients, graphs)))


def with_replaced_features(graphs):
    dataset = Stored(graphs)
    dataset.get(9)  # The dataset goes on handing out this graph as it was.
    dataset._data.x = 2 * dataset._data.x
    return dataset


UNUSUAL = {
    "transform": lambda graphs: Stored(graphs, doubled),
    "own get": Doubling,
    "replaced features": with_replaced_features,
    "short loader": lambda graphs: DataLoader(graphs, batch_size=5, drop_last=True),
    "sampler": lambda graphs: DataLoader(graphs, batch_size=5, sampler=range(11, 1, -1)),
    "batches": lambda graphs: [Batch.from_data_list(graphs[i : i + 2]) for i in range(10)],
    "int32": lambda graphs: [g.update({"edge_index": g.edge_index.int()}) for g in graphs],
    "gradients": lambda graphs: [g.update({"x": g.x.requires_grad_()}) for g in graphs],
}


@pytest.mark.parametrize("form", UNUSUAL)
def test_the_graphs_are_those_that_iterating_gives(form):
    given = UNUSUAL[form](make())
    scores = explain(given)
    graphs = [g for item in given for g in (item.to_data_list() if "ptr" in item else [item])]
    assert_close(scores, list(map(gradients, graphs)))


def test_dgl_batches_and_index_types_in_a_list():
    graphs = make()
    twins = list(map(on_dgl, graphs))
    for mixed in ([*twins[:10], dgl.batch(twins[10:])], [*twins[:11], twins[11].int()]):
        assert_close(explain(mixed, dgl_model), list(map(gradients, graphs)))


FAULTS = {
    "graph 11 refers to node 9": lambda g: g.edge_index[0].fill_(9),
    "graph 11 refers to node -1": lambda g: g.edge_index[1].fill_(-1),
    "'x' of graph 11 holds NaN": lambda g: g.x[2].fill_(torch.nan),
    "'edge_attr' has shape": lambda g: g.update({"edge_attr": g.edge_attr[1:]}),
}


@pytest.mark.parametrize("form", ["list", "stored", "loader"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(form, message):
    graphs = make()
    FAULTS[message](graphs[11])
    with pytest.raises(InputError, match=message):
        explain(SHELVED[form](graphs))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("must be integers", {"edge_index": torch.zeros(2, 12)}),
        ("rows of .x. have shape", {"x": torch.ones(9, D + 1)}),
    ],
)
def test_a_graph_that_cannot_join_the_list(message, change):
    graphs = make()
    graphs[11].update(change)
    with pytest.raises(InputError, match=message):
        explain(graphs)
