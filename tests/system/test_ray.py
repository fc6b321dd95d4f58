import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import ray
from splatlabel.pipelines.cli.outcomes import follow
from splatlabel.pipelines.plan import Plan, Request
from splatlabel.pipelines.run import run
from splatlabel.pipelines.runners.actors import Pool, PoolShape, pool_shape
from splatlabel.pipelines.runners.cluster import ray_session
from splatlabel.pipelines.runners.task import Outcome, Progress, Task
from splatlabel.pipelines.settings import ComputeSettings, load_settings
from splatlabel.storage.errors import BadInput

GIB = 1 << 30
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = RayParams(gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), object_store_memory=80 << 20)
options.update(node_ip_address="127.0.0.1", dashboard_agent_listen_port=0, min_worker_port=0, max_worker_port=0)
node = Node(options)
signal.pause()
"""


@pytest.mark.parametrize(
    ("settings", "nodes", "logs", "shape"),
    [
        ({}, [{"CPU": 2, "memory": 4 * GIB}], 9, (1, 2, 0)),
        ({}, [{"CPU": 2, "memory": 16 * GIB}], 9, (2, 1, 0)),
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


@pytest.fixture
def nap(tmp_path):
    """A task whose outcome tells its process, and when it began to read, began to compute and ended."""

    class Nap(Task):
        out = str(tmp_path)

        def __init__(self, log_id, seconds=0.0, then=None):
            self.log_id, self.seconds, self.then = log_id, seconds, then

        def run(self, host, scratch):
            times = {"pid": os.getpid(), "read": time.time()}
            yield Progress(self.log_id, "compute")
            times["computed"] = time.time()
            time.sleep(self.seconds)
            if self.then:
                self.then()
            yield Outcome(self.log_id, "published", amounts=times | {"ended": time.time()})

    return Nap


def outcomes_of(tasks, gives_way=True, **compute):
    events = Pool(ComputeSettings(workers=1, **compute), len(tasks), gives_way).run(iter(tasks))
    return {event.log_id: event for event in events if isinstance(event, Outcome)}


def test_an_actor_stays_warm_and_reads_one_log_while_it_computes_another(cluster, nap):
    outcomes = outcomes_of([nap("a", 3), nap("b")])
    first, second = outcomes["a"].amounts, outcomes["b"].amounts
    assert first["pid"] == second["pid"]
    assert second["read"] < first["ended"] <= second["computed"]


def test_a_log_that_always_exhausts_memory_fails_alone(cluster, nap, eventually):
    killed = nap("killed", 1, lambda: os.kill(os.getpid(), signal.SIGKILL))  # as the kernel does
    outcomes = outcomes_of([killed, nap("beside"), nap("refused", then=lambda: bytearray(1 << 60))])
    assert {name: outcome.status for name, outcome in outcomes.items()} == {
        "killed": "failed",
        "beside": "published",
        "refused": "failed",
    }
    assert "its worker died 3 times" in outcomes["killed"].detail
    assert "out of memory" in outcomes["refused"].detail
    eventually(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


def test_a_cluster_without_a_fitting_node_is_reported_and_given_up(cluster, nap, capsys):
    compute = ComputeSettings(ray_address=cluster, cpus_per_worker=999, node_wait_minutes=0.001)
    pool, cause = Pool(compute, 1), "no node of the Ray cluster has 999 CPUs"
    pool.fitted_at += 3600  # however long the first look takes
    events = pool.run(iter([nap("a")]))
    follow([next(event for event in events if event.note)] * 2, 1)
    assert capsys.readouterr().err.count(cause) == 1
    pool.fitted_at -= 3600
    with pytest.raises(OSError, match=f"{cause}.*start a worker node"):
        list(events)


def test_workers_shrink_when_the_node_that_they_were_sized_for_is_gone(cluster, nap):
    pool = Pool(ComputeSettings(ray_address=cluster, node_wait_minutes=0.5), 1)
    pool.shape = PoolShape(1, 999, 0.0)
    assert [event.log_id for event in pool.run(iter([nap("a")])) if isinstance(event, Outcome)] == ["a"]


def test_a_backfill_gives_way_to_a_nightly_run_on_a_full_cluster(cluster, nap, eventually):
    whole = {"ray_address": cluster, "cpus_per_worker": int(ray.cluster_resources()["CPU"]), "give_way_minutes": 0.001}
    with ThreadPoolExecutor() as pool:
        backfill = pool.submit(outcomes_of, [nap(name, 1.5) for name in "abc"], **whole)
        eventually(lambda: not ray.available_resources().get("CPU"))
        nightly = outcomes_of([nap(name, 0.5) for name in "xy"], False, **whole)
    assert nightly["x"].amounts["pid"] == nightly["y"].amounts["pid"]
    assert nightly["y"].amounts["ended"] < backfill.result()["c"].amounts["read"]


def test_a_killed_actor_and_a_lost_node_change_nothing(
    cluster, archive, labelled, rows, server, eventually, processes, assert_same_labels, tmp_path
):
    cpus = int(ray.cluster_resources()["CPU"]) + 1  # so that only the added nodes fit a worker
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")

    @contextmanager
    def node(name):
        """`ray start` would look up this machine's outward address."""
        variables = {"HOME": str(tmp_path), "NODE": f"{tmp_path}/{name}", "SPT_NOENV": "1"}
        before = len(ray.nodes())
        with server([sys.executable, "-c", NODE, cluster, str(cpus)], tmp_path / name, env=os.environ | variables):
            eventually(lambda: len(ray.nodes()) > before, 90)
            yield

    def kill(name, what):
        victims = [pid for pid, command in processes(f"{tmp_path}/{name}").items() if what in command]
        assert victims
        for pid in victims:
            os.kill(pid, signal.SIGKILL)

    compute = {"ray_address": cluster, "workers": 1, "cpus_per_worker": cpus}
    settings = load_settings(overrides={"denoiser": {"mode": "off"}, "compute": compute})
    events = run(Plan(Request(str(archive), str(tmp_path / "out"), settings, detections=str(archive.detections))))
    with node("first"):
        for what in ("ray::Actor", ""):
            next(event for event in events if getattr(event, "stage", "") == "propose")
            kill("first", what)
    with node("second"):
        assert [event.status for event in events if isinstance(event, Outcome)] == ["published"] * 2
    assert_same_labels(rows(tmp_path / "out"), rows(labelled))


def test_no_ray_process_outlives_a_killed_driver(splatlabel, archive, eventually, processes, tmp_path):
    mark = str(tmp_path / "driver")
    command = [splatlabel, "label", archive.root, "--out", tmp_path / "out", "--detections", archive.detections]
    with subprocess.Popen(command, env=os.environ | {"DRIVER": mark}) as driver:
        eventually(lambda: any("ray::Actor" in command for command in processes(mark).values()))
        driver.kill()
    try:
        eventually(lambda: not processes(mark), 30)
    finally:
        for pid, command in processes(mark).items():
            print(command)
            os.kill(pid, signal.SIGKILL)


def test_a_cluster_is_joined_by_address(cluster, splatlabel, archive, labelled, rows, assert_same_labels, tmp_path):
    options = ["--out", tmp_path, "--detections", archive.detections, "--denoiser", "off", "--ray", cluster]
    subprocess.run([splatlabel, "label", archive.root, *options], check=True, timeout=300)
    assert_same_labels(rows(tmp_path), rows(labelled))
