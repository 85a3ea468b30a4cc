"""The matrix's comparisons on other kinds of layer."""

import dgl
import torch
from dgl.nn import GATConv, GATv2Conv, GINConv, GraphConv, SAGEConv
from dgl.ops import segment_reduce
from torch import nn

from benchmarks import data, matrix, models, twins
from benchmarks.record import best_time, markdown

KINDS = (
    *models.KINDS,
    "GATv2",
    "Transformer",
    "SAGE max",
    "GEN",
    "Edge",
    "GatedGraph",
    "FiLM",
    "LE",
)
SINGLE_PASS = ("Saliency", "PGExplainer")
CELLS = [
    *((job, 1) for job in SINGLE_PASS),
    *((job, 512) for job in (*SINGLE_PASS, "IntegratedGradients", "Occlusion", "GNNExplainer")),
]


class MailboxGAT(GATConv):
    """With a reduce function of its own, as in DGL's tutorial."""

    def forward(self, graph, feat):
        def attend(nodes):
            return {"out": (nodes.mailbox["logit"].softmax(1) * nodes.mailbox["z"]).sum(1)}

        def send(edges):
            logit = self.leaky_relu(edges.src["left"] + edges.dst["right"])
            return {"z": edges.src["z"], "logit": logit}

        with graph.local_scope():
            z = graph.ndata["z"] = self.fc(feat).view(len(feat), self._num_heads, -1)
            graph.ndata["left"] = (z * self.attn_l).sum(-1, keepdim=True)
            graph.ndata["right"] = (z * self.attn_r).sum(-1, keepdim=True)
            graph.update_all(send, attend)
            return graph.ndata["out"] + self.bias.view(z.shape[1:])


ON_DGL = {
    "GCN": GraphConv,
    "GAT": lambda inputs, outputs: GATConv(inputs, outputs // 4, 4),
    "GAT, own reducer": lambda inputs, outputs: MailboxGAT(inputs, outputs // 4, 4),
    "GATv2": lambda inputs, outputs: GATv2Conv(inputs, outputs // 4, 4),
    "SAGE": lambda inputs, outputs: SAGEConv(inputs, outputs, "mean"),
    "GIN": lambda inputs, outputs: GINConv(models.convolution("GIN", inputs, outputs).nn),
}


class OnDGL(nn.Module):
    """The architecture of ``models.GraphModel``. Weights do not affect time."""

    def __init__(self, kind, features, width=64):
        super().__init__()
        self.adds_loops = kind not in ("SAGE", "GIN")
        self.layers = nn.ModuleList(ON_DGL[kind](each, width) for each in (features, width, width))
        self.head = models.head(width, 2)

    def forward(self, graph, feat):
        edges = dgl.add_self_loop(graph) if self.adds_loops else graph
        for layer in self.layers:
            feat = layer(edges, feat).flatten(1).relu()
        return self.head(segment_reduce(graph.batch_num_nodes(), feat, "mean"))


def measure(kind, job, count):
    torch.manual_seed(0)
    graphs = data.tu("NCI109")[:count]

    def scene(model, inputs):
        return matrix.Scene(model.eval(), inputs if count > 1 else inputs[0])

    def seconds(on):
        return best_time(matrix.ours(job, on, warm=count == 1), warm=count == 1)[1]

    on = scene(models.GraphModel(kind.partition(",")[0], graphs[0].num_features), graphs)
    row = {"PyG": seconds(on)}
    if kind in KINDS:
        row["peer"] = matrix.peer_time(matrix.peer(job, on))
    if kind in ON_DGL:
        others = [twins.graph_of(graph, loops=False) for graph in graphs]
        on = scene(OnDGL(kind, graphs[0].num_features), others)
        row["DGL"] = seconds(on)
    return row


def run(record):
    for kind in dict.fromkeys([*KINDS, *ON_DGL]):
        for job, count in CELLS:
            record.measure((kind, job, count), measure, kind, job, count)


def report(rows):
    def table(title, column, kinds):
        def cell(row):
            return f"{row[column] / row['PyG']:.3g}x" if row else ""

        lines = [[k, *(cell(rows.get((k, job, str(n)))) for job, n in CELLS)] for k in kinds]
        return markdown([title, *(f"{job}, {count}" for job, count in CELLS)], lines)

    return "\n".join(
        [table("The peer over ours", "peer", KINDS), table("Ours on DGL over PyG", "DGL", ON_DGL)]
    )
