"""``fit`` on two ranks. Run as a script, this file is what each rank does."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from captum_graph.attr import TAGE, LinearTAGE, PGExplainer
from captum_graph.errors import InputError
from test_learned import Bonds, coloured


def explain(distributed):
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    graphs, shown = coloured(128), coloured(10, start=500)
    graphs = graphs[int(os.environ["RANK"]) :: 2] if distributed else graphs
    found = {"truth": torch.cat([graph.x[graph.edge_index].prod(0)[:, 1] for graph in shown])}
    for kind in (TAGE, LinearTAGE):
        fitted = kind(Bonds(), steps=100, width=32).fit(graphs, distributed=distributed)
        found[kind.__name__] = torch.cat(fitted.attribute(shown, condition=[0, 1, 0]))
    fitted = PGExplainer(Bonds(), task="multiclass", steps=100).fit(graphs, distributed=distributed)
    return found | {"PGExplainer": torch.cat(fitted.attribute(shown, target=1))}


def test_two_ranks_fit_one_explainer_as_good_as_one_ranks(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    subprocess.run(
        [*launch, __file__, tmp_path], check=True, timeout=300, env=os.environ | loopback
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_close(first, second)
    alone, truth = explain(distributed=False), first.pop("truth").bool()

    def auc(scores):
        return (scores[truth][:, None] > scores[~truth]).double().mean()

    for name, scores in first.items():
        assert auc(scores) > max(0.95, auc(alone[name]) - 0.01), name


def test_it_needs_torchrun():
    with pytest.raises(InputError, match="torchrun"):
        TAGE(Bonds()).fit(coloured(2), distributed=True)


if __name__ == "__main__":
    torch.save(explain(distributed=True), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
