"""The same graph on DGL."""

import dgl


def on_dgl(graph):
    twin = dgl.graph(tuple(graph.edge_index), num_nodes=graph.num_nodes)
    twin.ndata["feat"] = graph.x
    if graph.edge_attr is not None:
        twin.edata["feat"] = graph.edge_attr
    return twin
