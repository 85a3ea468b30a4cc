"""The TAGE paper's fidelity tables, by its metric and by ours, with every method's defaults."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from matplotlib import pyplot

from benchmarks import data, encoders, models
from benchmarks.record import markdown
from captum_graph import attr, metrics, viz
from captum_graph.nn import embed, train_head

MOLECULES = ("BACE", "HIV", "BBBP", "SIDER")
GROUPS = {"GIN": MOLECULES, "GCN": MOLECULES, "PPI": tuple("01234"), "ACM": ("paper", "author")}
METHODS = (
    "TAGE",
    "LinearTAGE",
    "PGExplainer",
    "PGExplainer of another task",
    "GNNExplainer",
    "GradCam",
    "DeepLift",
    "Random",
)
FRACTIONS = (0.05, 0.1, 0.2, 0.4)
PUBLISHED = {
    "GIN": {"TAGE": (0.378, 0.595, 0.193, 0.521), "PGExplainer": (0.252, 0.473, 0.182, 0.444)},
    "PPI": {
        "TAGE": (0.271, 0.300, 0.499, 0.289, 0.330),
        "PGExplainer": (0.184, 0.197, 0.345, 0.262, 0.242),
    },
}


@dataclass
class Case:
    """One task. ``both`` and ``paper`` are the arguments that pick each metric's examples."""

    model: Any
    task: str
    training: Any
    both: dict
    paper: dict
    k: int
    fit: dict = field(default_factory=dict)


def half_of_each(labels):
    """200 random positions, with as near to 100 positives as there are."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    positive, negative = order[labels[order] == 1], order[labels[order] == 0]
    positive = positive[: max(100, 200 - len(negative))]
    return positive, negative[: 200 - len(positive)]


@cache
def encoder_of(group):
    return (
        encoders.PublicGCN()
        if group == "GCN"
        else encoders.pretrained(group.replace("GIN", "ZINC"))
    )


@cache
def case(group, name):
    encoder = encoder_of(group)
    if group == "ACM":
        graph, labels = data.acm_as_one_type()
        labels, first = labels[name], (name == "author") * len(labels["paper"])
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        shown, known = order[:200], order[200:]
        head = train_head(embed(encoder, graph)[first + known], labels[known], task="multiclass")
        both = {"inputs": graph, "index": first + shown}
        paper = both | {"target": labels[shown]}
        model = encoders.NodeModel(encoder, head)
        return Case(model, "multiclass", graph, both, paper, 5, {"index": first + known})
    if group == "PPI":
        training, graph = data.ppi()[:20], data.ppi()[22]
        labels = torch.cat([each.y[:, int(name)] for each in training])
        model = encoders.NodeModel(
            encoder, train_head(embed(encoder, training), labels, task="binary")
        )
        positive, negative = half_of_each(graph.y[:, int(name)])
        both = {"inputs": graph, "index": torch.cat([positive, negative])}
        paper = {"inputs": graph, "index": positive, "target": 1}
        return Case(model, "binary", training, both, paper, 200)
    training, held_out = data.by_scaffold(name.lower())
    labels = torch.cat([graph.y for graph in training])
    column = (labels.mean(0) - 0.5).abs().argmin()  # Of SIDER's labels, the most balanced.
    head = train_head(embed(encoder, training), labels[:, column], task="binary")
    chosen = half_of_each(torch.cat([graph.y[:, column] for graph in held_out]))
    positive, negative = ([held_out[i] for i in part] for part in chosen)
    both, paper = {"inputs": positive + negative}, {"inputs": positive, "target": 1}
    model = encoders.MoleculeModel(encoder, head)
    return Case(model, "binary", training, both, paper, 10 if name == "BBBP" else 5)


def level_of(group):
    return "node" if group in ("PPI", "ACM") else "graph"


@cache
def task_agnostic(group, method):
    """Fitted once per encoder. For molecules that is on ZINC, so on none of the tasks' data."""
    kind, file = getattr(attr, method), models.CACHE / f"{method}-{group}.safetensors"
    if not file.exists():
        graphs = (
            data.zinc(8000, "codes") if level_of(group) == "graph" else encoders.RECIPES[group][1]()
        )
        kind(encoder_of(group), level=level_of(group)).fit(graphs).save(file)
    return kind.load(file, encoder_of(group))


@cache
def per_task(group, name):
    on = case(group, name)
    return attr.PGExplainer(on.model, task=on.task, level=level_of(group)).fit(
        on.training, **on.fit
    )


def scores(group, name, method, examples):
    on = case(group, name)
    if "TAGE" in method:
        return task_agnostic(group, method).attribute(**examples, head=on.model.head, task=on.task)
    if method == "PGExplainer":
        return per_task(group, name).attribute(**examples)
    if method == "PGExplainer of another task":
        other = GROUPS[group][GROUPS[group].index(name) - 1]
        return per_task(group, other).attribute(**examples | {"target": None})
    if method != "Random":
        return getattr(attr, method)(on.model, task=on.task).attribute(**examples)
    torch.manual_seed(0)
    if "index" in examples:
        return torch.rand(len(examples["index"]), examples["inputs"].num_edges)
    return [torch.rand(graph.num_edges) for graph in examples["inputs"]]


def measure(group, name, method):
    on = case(group, name)
    fractions = FRACTIONS if group != "PPI" or name == "0" else (0.1,)
    given = {"task": on.task, "scores": scores(group, name, method, on.both), **on.both}
    curve = metrics.fidelity_curve(on.model, fractions=fractions, **given)
    given = {"task": on.task, "scores": scores(group, name, method, on.paper), **on.paper}
    removal = metrics.node_removal_fidelity(on.model, k=on.k, **given)
    return {
        "paper": removal.fidelity.mean(),
        "sparsity": removal.sparsity.mean(),
        **{f"plus {fraction}": row.mean() for fraction, row in zip(fractions, curve.plus)},
    }


def run(record):
    for group, names in GROUPS.items():
        for name in names:
            for method in METHODS:
                record.measure((group, name, method), measure, group, name, method)


def report(rows):
    def cell(*key):
        if key not in rows:
            return "not run"
        return "{:.3f} / {paper:.3f} ({sparsity:.2f})".format(rows[key]["plus 0.1"], **rows[key])

    tables = []
    for group, names in GROUPS.items():
        lines = [[method, *(cell(group, name, method) for name in names)] for method in METHODS]
        for method, values in PUBLISHED.get(group, {}).items():
            lines.append([f"{method}, published", *(f"/ {value:.3f}" for value in values)])
        tables.append(markdown([group, *names], lines))
    return "\n".join(tables)


def draw(rows, folder):
    folder.mkdir(exist_ok=True)
    panels = [(g, n) for g, names in GROUPS.items() for n in names if g != "PPI" or n == "0"]
    figure, axes = pyplot.subplots(3, 4, figsize=(15, 10), layout="constrained")
    for (group, name), ax in zip(panels, axes.flat):
        curves = {}
        for method in METHODS:
            plus = torch.tensor([[rows[group, name, method][f"plus {f}"]] for f in FRACTIONS])
            curves[method] = metrics.FidelityCurve(torch.tensor(FRACTIONS), plus, plus)
        viz.draw_fidelity_curves(curves, title=f"{group}: {name}", ax=ax)
        key = ax.get_legend()
        key.remove()
    axes[-1, -1].legend(key.legend_handles, METHODS, loc="center", frameon=False)
    axes[-1, -1].set_axis_off()
    figure.savefig(folder / "fidelity_curves.png", dpi=75)
    draw_molecules(folder)


def draw_molecules(folder):
    """For each task, the first held-out positive of a middling size that its head is sure of."""
    explainer, shown = task_agnostic("GCN", "LinearTAGE"), []
    heads = [case("GCN", name).model.head for name in MOLECULES]
    for name, head in zip(MOLECULES, heads):
        graphs = [g for g in case("GCN", name).paper["inputs"] if 16 <= g.num_nodes <= 28]
        sure = head(embed(encoder_of("GCN"), graphs))[:, 0] > 1
        shown.append(graphs[int(sure.int().argmax())])
    smiles = [graph.smiles for graph in shown]
    per_task = explainer.attribute(
        shown, "all", head=lambda z: torch.cat([head(z) for head in heads], 1), task="multilabel"
    )
    per_dimension = explainer.attribute(shown, condition=torch.eye(300)[:4])
    for file, scores, titles in (
        ("molecules_by_task", per_task, MOLECULES),
        ("molecules_by_dimension", per_dimension, [f"dimension {n}" for n in range(4)]),
    ):
        viz.draw_molecule_grid(smiles, scores, titles)[0, 0].figure.savefig(
            folder / f"{file}.png", dpi=90
        )
