"""Bulk attribution on a local Ray."""

import ipaddress
import os
import signal

import psutil
import pytest
import torch
from pyarrow import parquet
from torch.testing import assert_close

from captum_graph.attr import TAGE, GNNExplainer, Saliency
from captum_graph.bulk import attribute_to_parquet, read_scores
from captum_graph.bulk._cluster import connected
from captum_graph.errors import CaptumGraphWarning, InputError
from test_heterogeneous import MODELS
from test_heterogeneous import make_graph as typed_graph
from zoo import GraphNet, make_dataset

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module", autouse=True)
def local_ray():
    with connected():
        yield


@pytest.fixture
def dataset():
    torch.set_default_dtype(torch.float32)  # As the workers have it.
    return make_dataset(11)


def test_the_local_ray_listens_on_loopback_only_and_reports_nothing():
    processes = psutil.Process().children(recursive=True)
    listening = [
        (process.name(), connection.laddr.ip)
        for process in (psutil.Process(), *processes)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for _, ip in listening}
    assert addresses and all(address.is_loopback for address in addresses), listening
    (raylet,) = (process for process in processes if process.name() == "raylet")
    assert raylet.environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_a_killed_worker_and_a_restart_lose_and_double_nothing(dataset, tmp_path):
    folder, flag, driver = tmp_path / "scores", tmp_path / "killed", os.getpid()

    def to_graph(position):
        if position == 6 and os.getpid() != driver and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return dataset[position]

    explainer, targets = (
        GNNExplainer(GraphNet(), task="multiclass", steps=6),
        [0, 1, 2] * 3 + [1, 0],
    )
    ids = [f"=graph {n}" for n in range(11)]

    def run():
        return attribute_to_parquet(
            explainer, range(11), folder, to_graph=to_graph, ids=ids, shard_size=3, target=targets
        )

    assert run() == (11, 0, 0) and flag.exists()
    kept = (folder / "part-000000.parquet").stat().st_mtime_ns
    (folder / "part-000003.parquet").rename(folder / ".left-by-a-crash.tmp")
    assert run() == (11, 0, 9)
    assert (folder / "part-000000.parquet").stat().st_mtime_ns == kept
    assert parquet.read_table(folder)["id"].to_pylist() == ids
    names, scores = zip(*read_scores(folder))
    assert list(names) == ids
    assert_close(list(scores), explainer.attribute(dataset, targets), atol=1e-5, rtol=0)


def test_bad_items_get_a_row_that_says_why(dataset, tmp_path):
    tage, options = TAGE(GraphNet(), steps=4).fit(dataset), {"head": torch.nn.Linear(3, 2)}
    expected = tage.attribute(dataset, "all", **options)
    dataset[0].x[0, 0] = torch.nan
    dataset[9].edge_index[0, 0] = 99
    with pytest.warns(CaptumGraphWarning, match="2 of 11"):
        attribute_to_parquet(tage, dataset, tmp_path, shard_size=9, target="all", **options)
    errors = parquet.read_table(tmp_path)["error"].to_pylist()
    assert "NaN" in errors[0] and "node 99" in errors[9]
    expected[0] = expected[9] = None
    assert_close([scores for _, scores in read_scores(tmp_path)], expected)


def test_heterogeneous_graphs(dataset, tmp_path):
    net, graphs = MODELS["to_hetero"](), [typed_graph(), typed_graph()]

    def model(graph):
        papers, owner = net(graph.x_dict, graph.edge_index_dict)["paper"], graph["paper"].batch
        return papers.new_zeros(graph.num_graphs, papers.shape[1]).index_add(0, owner, papers)

    attribute_to_parquet(Saliency(model), graphs, tmp_path)
    assert_close([scores for _, scores in read_scores(tmp_path)], Saliency(model).attribute(graphs))


def test_a_folder_belongs_to_one_job(dataset, tmp_path):
    model = GraphNet()
    attribute_to_parquet(Saliency(model), dataset, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for differing, explainer, inputs, options in (
        ("explainer", Saliency(GraphNet()), dataset, {}),
        ("method", Saliency(model, masking="message"), dataset, {}),
        ("inputs", Saliency(model), dataset[::-1], {}),
        ("options", Saliency(model), dataset, {"target": 1}),
        ("shard_size", Saliency(model), dataset, {"shard_size": 2}),
    ):
        with pytest.raises(InputError, match=f"differs in {differing}:"):
            attribute_to_parquet(explainer, inputs, tmp_path, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    (tmp_path / "_manifest.json").unlink()
    with pytest.raises(InputError, match="holds other files"):
        attribute_to_parquet(Saliency(model), dataset, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 7}, "out of the range"),
        ({"target": [0, 1]}, "2 entries"),
        ({"ids": [1] * 11}, "1 distinct"),
        ({"index": 0}, "index="),
        ({"to_graph": lambda item: None}, "none of the first"),
    ],
)
def test_bad_arguments_leave_no_folder(options, message, dataset, tmp_path):
    with pytest.raises(InputError, match=message):
        attribute_to_parquet(Saliency(GraphNet()), dataset, tmp_path / "scores", **options)
    assert not (tmp_path / "scores").exists()


def test_an_error_on_a_worker_arrives_as_itself(dataset, tmp_path):
    with pytest.raises(InputError, match="from number 8 on: target 5"):
        attribute_to_parquet(
            Saliency(GraphNet()), dataset, tmp_path, shard_size=8, target=[0] * 10 + [5]
        )
