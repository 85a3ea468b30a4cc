"""Layers put together at random give the same scores on the fast paths as on the plain ones."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.utils import degree, scatter, softmax

from captum_graph._replay import messages, projections
from helpers import FEATURES as D
from test_fast_paths import fused, replayed_steps
from test_local_changes import went_local
from zoo import make_dataset, make_graph


def fixed(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 2


def linear(rows, outputs=D, bias=True):
    return F.linear(rows, fixed(outputs, rows.shape[1]), fixed(outputs) if bias else None)


def zeroed(rows):
    rows = rows + 0
    rows[rows > 0.3] = 0
    return rows


ON_ROWS = {
    "nothing": lambda x: x,
    "linear": linear,
    "no bias": lambda x: linear(x, bias=False),
    "product": lambda x: x @ fixed(D, D),
    "wide": lambda x: linear(linear(x, 9)),
    "narrow": lambda x: linear(linear(x, 2)),
    "relu": torch.relu,
    "in place": lambda x: F.leaky_relu(x + 0.1, inplace=True),
    "sigmoid": torch.sigmoid,
    "tanh": lambda x: linear(x).tanh(),
    "residual": lambda x: x + linear(x).sigmoid(),
    "square": lambda x: x * x,
    "heads": lambda x: (x.view(-1, 2, 2) * fixed(1, 2, 2)).sum(-1).repeat(1, 2),
    "split rows": lambda x: linear(x.reshape(-1, 2), 2).reshape(-1, D),
    "gate": lambda x: torch.mul(*linear(x, 2 * D).chunk(2, dim=-1)),
    "stack": lambda x: torch.stack([x, linear(x)]).mean(0),
    "axis": lambda x: torch.stack([x, linear(x)], axis=1).sum(axis=1),
    "new axis": lambda x: torch.cat([x[:, None], x[:, None]], dim=2).flatten(1)[:, 2:6],
    "norm": lambda x: F.layer_norm(x + fixed(D), [D]),
    "zeroed": zeroed,
    "gru": lambda x: torch.gru_cell(x, x.sin(), *(fixed(3 * D, *s) for s in ([D], [D], [], []))),
}
MESSAGES = {
    "sender": lambda i, j, bond: j,
    "bond": lambda i, j, bond: j + bond,
    "both": lambda i, j, bond: i + j,
    "less": lambda i, j, bond: (j - i) * bond[:, 1:2],
    "difference": lambda i, j, bond: linear(torch.cat([i, j - i], dim=1)),
    "joined": lambda i, j, bond: linear(torch.cat([i, bond, j], dim=-1), bias=False),
    "gated": lambda i, j, bond: j * (linear(i) + linear(j, bias=False)).sigmoid(),
    "scaled": lambda i, j, bond: i * (j * bond[:, :1]),
    "dot": lambda i, j, bond: (i * j).sum(-1, keepdim=True).tanh() * j,
}


def normalised(rows, to, size):
    scale = degree(to, size).pow(-0.5)
    scale[scale == torch.inf] = 0
    return scatter(rows * scale[to][:, None], to, dim_size=size)


AGGREGATIONS = {
    **{
        how: lambda rows, to, size, how=how: scatter(rows, to, dim_size=size, reduce=how)
        for how in ("sum", "mean", "max")
    },
    "index_add": lambda rows, to, size: torch.ones(size, D).index_add(0, to, rows),
    "normalised": normalised,
    "attention": lambda rows, to, size: scatter(
        rows * softmax(linear(rows, 1), to, num_nodes=size), to, dim_size=size
    ),
    "by channel": lambda rows, to, size: gnn.SoftmaxAggregation()(rows, to, dim_size=size),
}
READOUTS = {"sum": gnn.global_add_pool, "max": gnn.global_max_pool, "nodes": lambda x, _: x}

layers = st.tuples(
    *(st.sampled_from(list(kind)) for kind in (ON_ROWS, MESSAGES, ON_ROWS, AGGREGATIONS, ON_ROWS))
)


@settings(max_examples=5 * settings().max_examples)
@given(
    stack=st.lists(layers, min_size=2, max_size=3),
    readout=st.sampled_from(list(READOUTS)),
    masking=st.sampled_from(["delete", "message"]),
    wrt=st.sampled_from(["edges", ("edges", "nodes"), "node_features"]),
    sparse_cost=st.sampled_from([0, projections.SPARSE_COST]),
)
def test_replays_and_local_changes(stack, readout, masking, wrt, sparse_cost):
    def model(x, edge_index, edge_attr, batch):
        source, target = edge_index
        for before, message, on_edges, aggregation, after in stack:
            rows = ON_ROWS[before](x)
            rows = ON_ROWS[on_edges](MESSAGES[message](rows[target], rows[source], edge_attr))
            x = (ON_ROWS[after](AGGREGATIONS[aggregation](rows, target, len(x))) + x).tanh()
        return READOUTS[readout](x, batch)

    dataset = [make_graph(20, 25)] if readout == "nodes" else make_dataset(3)
    for graph in dataset:
        graph.edge_attr = fixed(graph.num_edges, D)
    inputs, call = dataset, {"wrt": wrt}
    if readout == "nodes":
        inputs, call = dataset[0], {"wrt": wrt, "index": [0, 7]}
    with pytest.MonkeyPatch.context() as patch:
        for module in (messages, projections):
            patch.setattr(module, "SPARSE_COST", sparse_cost)
        assert fused(lambda: replayed_steps(model, inputs, masking, **call))[0]
        assert went_local(model, inputs, making={"masking": masking}, target=1, **call)
