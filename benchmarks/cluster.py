"""Past one process: a fit on two ranks, and all of ZINC through Ray with failures on the way.

Run as a script, this is one of the processes that the suite starts.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from pyarrow import parquet

from benchmarks import data, models
from benchmarks.record import markdown
from captum_graph import attr
from captum_graph.bulk import attribute_to_parquet, read_scores
from captum_graph.datasets import from_smiles
from captum_graph.metrics import fidelity

ITSELF = ["-m", "benchmarks.cluster"]


def fit(file, distributed=True):
    model, training, *_ = models.graph_classifier("BACE", "GCN")
    explainer = attr.TAGE(model.encoder).fit(training, distributed=distributed)
    if os.environ.get("RANK", "0") == "0":
        explainer.save(file)


def ranks():
    model, _, _, test = models.graph_classifier("BACE", "GCN")
    row = {}
    with tempfile.TemporaryDirectory() as folder:
        files = {name: f"{folder}/{name}" for name in ("one rank", "two ranks")}
        fit(files["one rank"], distributed=False)
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run([*launch, *ITSELF, "fit", files["two ranks"]], check=True)
        for name, file in files.items():
            tage = attr.TAGE.load(file, model.encoder)
            scores = tage.attribute(test, head=model.head, task="multiclass")
            row[name] = fidelity(model, test, scores, task="multiclass").plus.mean()
    random = [torch.rand_like(each) for each in scores]
    return row | {"random": fidelity(model, test, random, task="multiclass").plus.mean()}


def zinc_job():
    with gzip.open(data.path("zinc/zinc250k.smi.gz"), "rt") as file:
        return attr.Saliency(models.graph_classifier("BACE", "GCN")[0]), file.read().split()


def explain(folder):
    return attribute_to_parquet(*zinc_job(), folder, to_graph=from_smiles)


def zinc():
    """A busy worker is killed after 4 shards, and the whole job after 16. Then it starts again."""
    with tempfile.TemporaryDirectory() as folder:
        job = psutil.Popen([sys.executable, *ITSELF, "explain", folder])

        def wait_for(shards):
            while len(list(Path(folder).glob("part-*"))) < shards:
                assert job.poll() is None
                time.sleep(0.1)

        wait_for(4)
        time.sleep(1)
        next(p for p in job.children(recursive=True) if p.name().startswith("ray::Map")).kill()
        wait_for(16)
        for process in [job, *job.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        summary = explain(folder)
        ids = parquet.read_table(folder, columns=["id"])["id"].to_pylist()
        explainer, smiles = zinc_job()
        sample = [(n, scores) for n, scores in read_scores(folder) if n % 500 == 0]
        direct = explainer.attribute(from_smiles([smiles[n] for n, _ in sample]))
    return {
        "inputs": len(smiles),
        "lost": len(set(range(len(smiles))) - set(ids)),
        "doubled": len(ids) - len(set(ids)),
        "failed": summary.failed,
        "resumed": summary.resumed,
        "difference": max((a - b).abs().max() for (_, a), b in zip(sample, direct)),
    }


def run(record):
    record.measure(["torchrun"], ranks)
    record.measure(["Ray"], zinc)


def report(rows):
    forms = {
        "torchrun": "Fidelity+ is {two ranks:.3f} on two ranks, {one rank:.3f} on one, and "
        "{random:.3f} for a random ranking.",
        "Ray": "Of {inputs:,.0f} molecules, {lost:.0f} are lost, {doubled:.0f} doubled and "
        "{failed:.0f} unparsed. The second run found {resumed:,.0f} done. Every 500th row is "
        "within {difference:.0e} of a direct call.",
    }
    return markdown(
        ["Job", "Result"], [[job, forms[job].format(**row)] for (job,), row in rows.items()]
    )


if __name__ == "__main__":
    {"fit": fit, "explain": explain}[sys.argv[1]](sys.argv[2])
