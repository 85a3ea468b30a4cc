"""What a user meets first: the documented examples, and installs with one backend."""

import doctest
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import nbformat
import pytest
import torch
from nbclient import NotebookClient
from torch_geometric.nn import global_mean_pool

import build_api
from captum_graph.datasets import from_smiles
from captum_graph_pyg import GCNEncoder

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@cache
def readme_names():
    exec(python_blocks(PAGES[0])[0], names := {})
    return names


@pytest.mark.parametrize("page", filter(python_blocks, PAGES), ids=lambda page: page.name)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    """A page's examples go on from the README's first one."""
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    names = dict(readme_names())
    for block in python_blocks(page)[page == PAGES[0] :]:
        exec(block, names)
    assert names["scores"] is not None


@pytest.fixture
def example_names(tmp_path, monkeypatch):
    """What docs/api.md says that the docstrings' examples assume."""
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    dataset = from_smiles(["CC(=O)Oc1ccccc1C(=O)O", "CCCCCN", "c1ccncc1CCO", "NCCCC(=O)O"])
    layers = GCNEncoder(13, 16)

    def encoder(x, edge_index, batch):
        return global_mean_pool(layers(x, edge_index), batch)

    def model(x, edge_index, batch):
        return head(encoder(x, edge_index, batch))

    head, scores = torch.nn.Linear(16, 2), [torch.rand(graph.num_edges) for graph in dataset]
    given = {"dataset": dataset, "graph": dataset[0], "scores": scores}
    return given | {"torch": torch, "encoder": encoder, "head": head, "model": model}


@pytest.mark.parametrize("module", build_api.MODULES)
def test_docstring_examples_run(module, example_names):
    public, runner = build_api.public(module), doctest.DocTestRunner()
    for name, value in public.items():
        names = example_names | build_api.public("captum_graph.attr") | public
        for test in doctest.DocTestFinder().find(value, name, globs=names):
            runner.run(test)
    assert runner.failures == 0


def test_the_api_reference_is_up_to_date():
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == build_api.page(), "make api"


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_tutorials_run(path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=300).execute(
        env=os.environ | {"MPLBACKEND": "inline", "OMP_NUM_THREADS": "1"}
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)


LAYERS_OF_IMPORTS = [
    {"errors", "_ragged", "_files", "_progress"},
    {"graph", "masking", "_training"},
    {"backend", "_replay"},
    {"_engine"},
    {"_learning", "_masked_model", "datasets"},
    {"nn"},
    {"attr"},
    {"metrics", "extending", "bulk"},
    {"viz", "testing"},
]


def test_imports_run_one_way():
    height = {name: n for n, names in enumerate(LAYERS_OF_IMPORTS) for name in names}
    for path in (ROOT / "captum_graph").rglob("*.py"):
        own, text = (
            path.relative_to(ROOT).with_suffix("").parts[1],
            path.read_text(encoding="utf-8"),
        )
        assert not re.search(r"^ *(from|import) (dgl|torch_geometric)", text, re.MULTILINE), path
        used = set(re.findall(r"^ *from captum_graph\.(\w+)", text, re.MULTILINE)) - {own}
        assert own == "__init__" or all(height[name] < height[own] for name in used), path


WITH_ONE_BACKEND = {
    "dgl": """
        from torch_geometric.data import Data
        from torch_geometric.nn import GraphConv
        graph, model = Data(x=torch.randn(3, 2), edge_index=torch.tensor(ends)), GraphConv(2, 2)
    """,
    "torch_geometric": """
        import dgl
        graph, model = dgl.graph(ends), dgl.nn.GraphConv(2, 2)
        graph.ndata["feat"] = torch.randn(3, 2)
    """,
}


@pytest.mark.parametrize("absent", WITH_ONE_BACKEND)
def test_each_backend_works_without_the_other(absent):
    program = f"""
        import sys, torch
        sys.modules["{absent}"] = sys.modules["rdkit"] = sys.modules["ray"] = None
        import captum_graph.attr, captum_graph.datasets, captum_graph.metrics, captum_graph.viz
        import captum_graph.bulk, captum_graph.nn
        assert not sys.modules.get("dgl") and not sys.modules.get("torch_geometric")
        ends = ([0, 1, 2], [1, 2, 0])
        {WITH_ONE_BACKEND[absent]}
        print(captum_graph.attr.Saliency(model).attribute(graph, index=1).nonzero().tolist())
    """
    program = "\n".join(line.strip() for line in program.splitlines())
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.endswith("[[0]]\n"), result.stderr
