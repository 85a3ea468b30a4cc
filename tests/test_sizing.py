"""How many graphs share a pass."""

from torch import nn
from torch_geometric.nn import global_add_pool

from captum_graph._engine import sizing
from captum_graph.attr import Saliency
from helpers import FEATURES as D
from zoo import make_graph


def largest_pass(widths):
    layers = nn.Sequential(*map(nn.Linear, [D, *widths], widths))
    passes = []

    def model(x, edge_index, batch):
        passes.append(len(x))
        rows = layers(x)[edge_index[0]]
        return global_add_pool(rows, batch[edge_index[1]], int(batch.max()) + 1)

    method, dataset = Saliency(model), [make_graph(12, 12)] * 200
    method.attribute(dataset, target=0)
    passes.clear()  # The self-checks have unions of their own.
    method.attribute(dataset, target=0)
    return max(passes)


def test_one_wide_layer_shrinks_a_pass_less_than_many_do(monkeypatch):
    monkeypatch.setattr(sizing, "_CPU_CHUNK_ELEMENTS", 2**17)
    narrow, one_wide, all_wide = map(largest_pass, ([8] * 9, [400, *[8] * 8], [400] * 9))
    assert narrow > one_wide >= 3 * all_wide
