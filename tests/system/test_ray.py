import subprocess

import pytest
import ray
from splatlabel.pipelines.actors import Pool, PoolShape, pool_shape
from splatlabel.pipelines.cluster import ray_session
from splatlabel.pipelines.job import Outcome
from splatlabel.pipelines.plan import Plan, Request
from splatlabel.pipelines.settings import ComputeSettings, load_settings
from splatlabel.storage.errors import BadInput

GIB = 1 << 30


@pytest.mark.parametrize(
    ("settings", "nodes", "logs", "shape"),
    [
        ({}, [{"CPU": 2, "memory": 4 * GIB}], 9, (1, 2, 0)),
        ({}, [{"CPU": 64, "memory": 25 * GIB}], 9, (4, 16, 0)),
        ({}, [{"CPU": 64, "memory": 500 * GIB}], 1, (1, 64, 0)),
        ({}, [{"CPU": 32, "GPU": 4, "memory": 500 * GIB}], 9, (4, 8, 1)),
        ({"ray_address": "head", "gpus_per_worker": 0.5}, [{}, {"CPU": 16, "GPU": 2}], 9, (4, 4, 0.5)),
        ({"ray_address": "head", "gpus_per_worker": 1, "workers": 6}, [{}], 9, (6, 4, 1)),
    ],
)
def test_the_pool_fits_the_machines(settings, nodes, logs, shape):
    assert pool_shape(ComputeSettings(**settings), nodes, logs) == PoolShape(*shape)


def test_a_worker_that_could_never_start_is_refused():
    with pytest.raises(BadInput, match="needs 2 CPUs and 1 GPUs"):
        pool_shape(ComputeSettings(gpus_per_worker=1), [{"CPU": 2}], 1)


@pytest.fixture(scope="module")
def cluster():
    with ray_session():
        yield ray.get_runtime_context().gcs_address


def test_a_killed_actor_is_replaced_and_a_log_that_kills_two_fails_alone(
    cluster, archive, labelled, rows, assert_same_labels, eventually, tmp_path
):
    settings = load_settings(overrides={"denoiser": {"mode": "off"}, "compute": {"workers": 1}})
    plan = Plan(Request(str(archive), str(tmp_path), settings, detections=str(archive.detections)))
    pool, outcomes = Pool(plan.recipe, 2), []
    for event in pool.run(plan.steps()):
        if isinstance(event, Outcome):
            outcomes.append(event)
        elif event.stage == "ingest":
            ((actor, _, attempt),) = pool.busy.values()
            if event.log_id == "sim-1" or attempt == 1:
                ray.kill(actor)
    assert [outcome.status for outcome in outcomes] == ["failed", "published"]
    assert "its worker died 2 times" in outcomes[0].detail
    assert_same_labels(rows(tmp_path), [row for row in rows(labelled) if row["log_id"] == "sim-2"])
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


def test_a_cluster_is_joined_by_address(cluster, splatlabel, archive, labelled, rows, assert_same_labels, tmp_path):
    options = ["--out", tmp_path, "--detections", archive.detections, "--denoiser", "off", "--ray", cluster]
    subprocess.run([splatlabel, "label", archive.root, *options], check=True, timeout=300)
    assert_same_labels(rows(tmp_path), rows(labelled))
