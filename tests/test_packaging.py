"""What a user meets first: the documented examples, and installs with one backend."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", filter(python_blocks, PAGES), ids=lambda page: page.name)
def test_documented_examples_run(page, tmp_path, monkeypatch):
    """A page's examples go on from the README's first one."""
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    names = {}
    for block in python_blocks(PAGES[0])[: page != PAGES[0]] + python_blocks(page):
        exec(block, names)
    assert names["scores"] is not None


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
        sys.modules["{absent}"] = sys.modules["rdkit"] = None
        import captum_graph.attr, captum_graph.datasets, captum_graph.metrics, captum_graph.viz
        assert not sys.modules.get("dgl") and not sys.modules.get("torch_geometric")
        ends = ([0, 1, 2], [1, 2, 0])
        {WITH_ONE_BACKEND[absent]}
        print(captum_graph.attr.Saliency(model).attribute(graph, index=1).nonzero().tolist())
    """
    program = "\n".join(line.strip() for line in program.splitlines())
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.endswith("[[0]]\n"), result.stderr
