"""The matrix's comparisons on a GPU, and how far its scores lie from the CPU's."""

from copy import copy, deepcopy
from functools import cache

import torch

from benchmarks import data, matrix, models
from benchmarks.record import best_time, markdown

MOLECULES = "4,096 molecules"
SCENES = (MOLECULES, "1 molecule", "128 Cora nodes", "118 DD graphs")
METHODS = ("GNNExplainer", "IntegratedGradients", "Occlusion", "Saliency", "PGExplainer", "TAGE")
JOBS = {
    MOLECULES: (
        *METHODS,
        *("DeepLift", "ShapleyValues", "LinearTAGE", "PGExplainer.fit", "TAGE.fit", "fidelity"),
    )
}
COMPARED_EDGES, BUDGET = 2**14, 0.3


@cache
def on_the_cpu(name, kind):
    if name != MOLECULES:
        return matrix.scene(name, "PyG")
    model = models.graph_classifier("Mutagenicity", kind)[0]
    return matrix.Scene(model, data.tu("Mutagenicity")[:4096])


@cache
def on_the_gpu(name, kind):
    on = on_the_cpu(name, kind)
    many = isinstance(on.inputs, list)
    inputs = [copy(g).cuda() for g in on.inputs] if many else copy(on.inputs).cuda()
    return matrix.Scene(deepcopy(on.model).cuda(), inputs, on.index)


def scores(job, on):
    """Of the first examples, as one vector."""
    if isinstance(on.inputs, list):
        total = 0
        first = [g for g in on.inputs if (total := total + g.num_edges) < COMPARED_EDGES]
        return torch.cat(matrix.ours(job, matrix.Scene(on.model, first), warm=False)()).cpu()
    found = matrix.ours(job, on, warm=False)()
    return (found.values() if found.is_sparse else found).cpu()


def measure(job, name, kind):
    on, warm = on_the_gpu(name, kind), name.startswith("1 ")
    work = matrix.ours(job, on, warm)
    work()  # CUDA loads each kernel on first use, for the peer too.
    torch.cuda.reset_peak_memory_stats()
    before, row = torch.cuda.memory_allocated(), {"ours": best_time(work, BUDGET, warm)[1]}
    row["MiB"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    if run := matrix.peer(job, on):
        row["peer"] = matrix.peer_time(run)
    if job in matrix.METHODS:
        gaps = (scores(job, on) - scores(job, on_the_cpu(name, kind))).abs()
        row |= {"gap": float(gaps.max()), "over 1e-4": float((gaps > 1e-4).double().mean())}
    return row


def run(record):
    if not torch.cuda.is_available():
        return
    cells = [("GNNExplainer", MOLECULES, kind) for kind in models.KINDS]
    cells += [(job, name, "GCN") for name in SCENES for job in JOBS.get(name, METHODS)]
    for cell in cells:
        record.measure((*cell, torch.cuda.get_device_name()), measure, *cell)


def report(rows):
    def line(job, kind, row):
        def shown(name, form, factor=1):
            return format(factor * row[name], form) if name in row else ""

        return [
            job if kind == "GCN" else f"{job}, {kind}",
            shown("ours", ",.1f", 1e3),
            shown("MiB", ",.0f"),
            shown("peer", ",.1f", 1e3),
            f"{row['peer'] / row['ours']:,.{1 if row['peer'] < 99 * row['ours'] else 0}f}x"
            if "peer" in row
            else "",
            shown("gap", ".0e"),
            shown("over 1e-4", ".2%"),
        ]

    header = ["Ours (ms)", "Peak (MiB)", "Peer (ms)", "Ratio"]
    header += ["Largest gap to the CPU", "Gaps over 1e-4"]
    tables = {}
    for (job, name, kind, device), row in rows.items():
        tables.setdefault(f"{name} on an {device}", []).append(line(job, kind, row))
    return "\n".join(markdown([title, *header], lines) for title, lines in tables.items())
