"""infra/compose's services as plain processes on loopback: their own commands, variables and configuration files."""

import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tomllib
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3
import pyarrow.parquet as pq
import pytest
import yaml
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError
from splatlabel.pipelines.runners.cluster import LOOPBACK_ONLY, NO_REPORTS
from splatlabel.pipelines.settings import load_settings

INFRA = Path(__file__).resolve().parents[2] / "infra"
TOOLS = ("docker-compose", "weed", "initdb", "postgres", "pg_dump", "ss")
PORTS = ("8333", "5432", "6379", "10001", "4000", "3000")
ALL = "list get put delete"
LAUNCH = """mutation { launchRun(executionParams: {
    selector: {repositoryLocationName: "splatlabel", repositoryName: "__repository__", jobName: "label_logs"},
    executionMetadata: {tags: [{key: "dagster/partition", value: "sim-1"}]}
}) { ... on LaunchRunSuccess {run {runId}} ... on Error {message} } }"""
# `ray start` joins no head under LOOPBACK_ONLY, and without it takes the machine's outward address for the node's.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda *_: "127.0.0.1"
main()
"""
LEAVE_A_RUN = """
from dagster import DagsterInstance, DagsterRun, DagsterRunStatus
DagsterInstance.get().add_run(DagsterRun("orphan", status=DagsterRunStatus.STARTED))
"""


class Stack:
    def __init__(self, root, exits, server, eventually, free_port):
        self.root, self.exits, self.server, self.eventually, self.free_port = root, exits, server, eventually, free_port
        self.ports, self.processes = {port: free_port() for port in PORTS}, {}
        subprocess.run([INFRA / "compose/make-secrets", root / "secrets"], check=True)
        self.secrets = dict(line.split("=") for line in (root / "secrets").read_text().split())
        self.secrets["SPLATLABEL_WEBHOOK"] = "http://127.0.0.1:9/hooks/key-of-the-webhook"
        files = (f"--file={INFRA}/compose/{name}.yaml" for name in ("compose", "compose.gpu"))
        command = [
            "docker-compose",
            *files,
            f"--env-file={root}/secrets",
            "--profile=operator",
            "config",
            "--format=json",
        ]
        variables = self.secrets | {"PATH": os.environ["PATH"], "SPLATLABEL_DETECTIONS": "s3://drives/detections.json"}
        self.compose = json.loads(subprocess.check_output(command, env=variables))
        (root / "identities.json").write_text(self.compose["configs"]["identities"]["content"])
        for folder in ("logs", "home", "dagster", "s3"):
            (root / folder).mkdir()
        (root / "home/ray_bootstrap_config.yaml").write_text("{}")  # as in the image
        for name in ("dagster.yaml", "workspace.yaml"):
            (root / "dagster" / name).write_text(self.here((INFRA / "compose" / name).read_text()))

    def here(self, text):
        """With this machine's addresses and folders in place of the containers'."""
        text = re.sub(r"0\.0\.0\.0|\b(s3|ray-head)(?=:\d)|^postgres$|(?<=host: )code", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: str(self.ports[port[0]]), text)
        folders = {"/infra": INFRA, "/opt/dagster/dagster_home": self.root / "dagster", "/data": self.root / "s3"}
        folders["/etc/seaweedfs"] = self.root
        return re.sub(rf"(?<![^= ])({'|'.join(folders)})\b", lambda folder: str(folders[folder[0]]), text)

    def environment(self, service):
        ours = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "RAY_AUTH"))}
        ours |= NO_REPORTS | LOOPBACK_ONLY | {"AWS_EC2_METADATA_DISABLED": "true", "HOME": str(self.root / "home")}
        ours |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "RAY_TMPDIR": str(self.root)}
        return ours | {
            name: self.here(value) for name, value in self.compose["services"][service].get("environment", {}).items()
        }

    def command(self, service):
        return [self.here(word) for word in self.compose["services"][service]["command"]]

    def run(self, service, *command, check=True, **changes):
        variables = self.environment(service) | changes
        done = subprocess.run(command, env=variables, cwd=self.root, capture_output=True, text=True, timeout=300)
        with (self.root / "logs/commands.log").open("a") as log:
            log.write(done.stdout + done.stderr)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def start(self, service, command, port=None, **options):
        log = self.root / f"logs/{service}.log"
        options |= {"env": self.environment(service), "cwd": self.root}
        process = self.exits.enter_context(self.server(command, log, **options))
        self.processes[service] = process
        if port:
            address = "127.0.0.1", self.ports[port]
            self.wait_for(lambda: not socket.create_connection(address).close())

    def wait_for(self, attempt, seconds=180):
        """Fails at once, with its log, if a service has ended."""

        def ended():
            return [service for service, process in self.processes.items() if process.poll() is not None]

        self.eventually(lambda: ended() or attempt(), seconds)
        assert not ended(), (self.root / f"logs/{ended()[0]}.log").read_text()[-5000:]

    def assert_healthy(self, service):
        test = [self.here(word) for word in self.compose["services"][service]["healthcheck"]["test"][1:]]
        self.wait_for(lambda: self.run(service, *test, check=False, PGPORT=str(self.ports["5432"])).returncode == 0)

    def s3(self, who):
        secret = self.secrets.get(f"S3_{who.upper()}_SECRET")
        config = Config(retries={"max_attempts": 0}, signature_version="s3v4" if secret else UNSIGNED)
        keys = {"aws_access_key_id": who, "aws_secret_access_key": secret or "none"}
        return boto3.client("s3", endpoint_url=self.here("http://s3:8333"), config=config, **keys)

    def graphql(self, query):
        body, headers = json.dumps({"query": query}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(self.here("http://127.0.0.1:3000/graphql"), body, headers)
        with urllib.request.urlopen(request, timeout=120) as response:
            return next(iter(json.load(response)["data"].values()))

    def listening(self):
        """The addresses on which the services and their children listen."""
        sessions = {process.pid for process in self.processes.values()}
        for line in subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines():
            with suppress(ProcessLookupError):
                if any(os.getsid(int(pid)) in sessions for pid in re.findall(r"pid=(\d+)", line)):
                    yield line.split()[3].rpartition(":")[0]


@contextmanager
def postgres_folder(stack):
    """What the postgres image does on its first start. The server refuses to run as root."""
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    settings = stack.environment("postgres")
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, **user)
        password = Path(folder, "password")
        password.write_text(settings["POSTGRES_PASSWORD"])
        options = [f"--username={settings['POSTGRES_USER']}", f"--pwfile={password}", "--auth=scram-sha-256"]
        data = ["-D", f"{folder}/data"]
        subprocess.run(["initdb", *data, *options, "--no-sync", "-E", "UTF8"], check=True, cwd=folder, **user)
        create = f"CREATE DATABASE {settings['POSTGRES_USER']}"
        subprocess.run(["postgres", "--single", *data, "postgres"], input=create, text=True, cwd=folder, **user)
        yield data, user


@pytest.fixture(scope="module")
def stack(server, eventually, free_port):
    """With the S3 server and its buckets."""
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.skip(f"{', '.join(missing)} not on PATH; .ci/run installs them")
    with TemporaryDirectory() as root, ExitStack() as exits:  # a short path, for Ray's sockets
        Path(root).chmod(0o711)
        stack = Stack(Path(root), exits, server, eventually, free_port)
        ports = [f"-{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        options = [f"{option}={free_port()}" for option in (*ports, "-s3.port.grpc")]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=100"]
        stack.start("s3", ["weed", *stack.command("s3"), *options])
        for _ in range(2):  # it runs at every start
            stack.run("buckets", *stack.command("buckets"))
        yield stack


@pytest.fixture(scope="module")
def deployed(stack, archive):
    """With every service, and the archive uploaded."""
    data, user = stack.exits.enter_context(postgres_folder(stack))
    address = ["-h", "127.0.0.1", "-p", str(stack.ports["5432"]), "-k", ""]
    stack.start("postgres", ["postgres", *data, *address, "-F"], "5432", stop=signal.SIGQUIT, **user)
    stack.assert_healthy("postgres")

    def start_node(service, program, *options, port=None):
        agent = f"--dashboard-agent-listen-port={stack.free_port()}"
        workers = ["--min-worker-port=0", "--max-worker-port=0"]  # two nodes share this machine's ports
        command = [*program, *stack.command(service)[1:], agent, *workers, *options]
        stack.start(service, command, port, stop=signal.SIGTERM)

    start_node("ray-head", ["ray"], port="10001")
    start_node("ray-worker", ["python", "-c", RAY_ON_LOOPBACK], "--num-cpus=2", "--num-gpus=0")
    stack.run("code", "python", "-c", LEAVE_A_RUN)
    stack.start("code", stack.command("code"), "4000")
    stack.assert_healthy("ray-head")
    stack.assert_healthy("code")
    uploader = stack.s3("uploader")
    for path in (path for path in archive.root.rglob("*") if path.is_file()):
        uploader.put_object(Bucket="drives", Key=str(path.relative_to(archive.root)), Body=path.read_bytes())
    stack.start("daemon", stack.command("daemon"))
    stack.start("webserver", stack.command("webserver"), "3000")
    return stack


@pytest.fixture(scope="module")
def finished_run(deployed):
    """The id of a run that went through the queue, for a log that the sensor registered."""
    partitions = '{assetNodeOrError(assetKey: {path: ["labels"]}) {... on AssetNode {partitionKeys}}}'
    deployed.wait_for(lambda: "sim-1" in deployed.graphql(partitions)["partitionKeys"])
    launched = deployed.graphql(LAUNCH)
    assert "run" in launched, launched
    query = f'{{runOrError(runId: "{launched["run"]["runId"]}") {{... on Run {{status endTime}}}}}}'
    deployed.wait_for(lambda: deployed.graphql(query)["endTime"], 400)
    assert deployed.graphql(query)["status"] == "SUCCESS", (deployed.root / "logs/code.log").read_text()[-5000:]
    return launched["run"]["runId"]


def test_only_the_ui_and_s3_are_published_and_only_on_loopback(stack):
    ports = {name: service["ports"] for name, service in stack.compose["services"].items() if "ports" in service}
    assert {name: [port["host_ip"] for port in ports[name]] for name in ports} == {
        "s3": ["127.0.0.1"],
        "webserver": ["127.0.0.1"],
    }


def test_compose_does_not_start_without_its_secrets(stack):
    command = ["docker-compose", f"--file={INFRA}/compose/compose.yaml", f"--env-file={os.devnull}", "config"]
    assert "make-secrets" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_queued_run_publishes_the_labels_that_a_local_one_does(
    deployed, finished_run, archive, label, rows, assert_same_labels, tmp_path
):
    files = (
        deployed.s3("reader").get_object(Bucket="labels", Key=f"{name}/sim-1.parquet") for name in ("labels", "review")
    )
    published = [row for file in files for row in pq.read_table(io.BytesIO(file["Body"].read())).to_pylist()]
    label(archive, tmp_path, "sim-1", settings={"denoiser": {}})
    assert_same_labels(published, rows(tmp_path))


def test_a_run_that_died_with_its_container_is_failed(deployed):
    runs = deployed.graphql('{runsOrError(filter: {pipelineName: "orphan"}) {... on Runs {results {status}}}}')
    assert runs["results"] == [{"status": "FAILURE"}]


def test_everything_listens_on_loopback(deployed, finished_run):
    addresses = list(deployed.listening())
    assert len(addresses) > len(PORTS)
    assert set(addresses) <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}


@pytest.mark.parametrize("address", ["ray-head:6379", "ray://ray-head:10001"])
def test_ray_refuses_a_wrong_token(deployed, address):
    join = f"import ray; ray.init({deployed.here(address)!r})"
    done = deployed.run("code", "python", "-c", join, check=False, RAY_AUTH_TOKEN="0" * 48)
    assert done.returncode != 0
    assert "token" in done.stderr.lower()


def test_no_secret_reaches_a_log_the_database_or_the_output(deployed, finished_run):
    database = f"host=127.0.0.1 port={deployed.ports['5432']} user=dagster"
    variables = {"PATH": os.environ["PATH"], "PGPASSWORD": deployed.secrets["POSTGRES_SECRET"]}
    texts = {"the database": subprocess.check_output(["pg_dump", database], env=variables)}
    assert finished_run.encode() in texts["the database"]
    for folder in ("logs", "home", "dagster", "ray"):
        files = [path for path in (deployed.root / folder).rglob("*") if path.is_file()]
        assert files
        texts |= {str(path): path.read_bytes() for path in files}
    admin = deployed.s3("admin")
    for item in admin.list_objects_v2(Bucket="labels")["Contents"]:
        texts[item["Key"]] = admin.get_object(Bucket="labels", Key=item["Key"])["Body"].read()
    secrets = {name: value.rpartition("/")[2].encode() for name, value in deployed.secrets.items()}
    assert [(name, where) for where, text in texts.items() for name in secrets if secrets[name] in text] == []


@pytest.mark.parametrize(
    ("bucket", "key", "rights"),
    [
        ("drives", "probe", {"pipeline": "list get", "operator": "list get", "uploader": "list put"}),
        ("labels", "versions/probe", {"pipeline": "list get put", "operator": ALL, "reader": "list get"}),
        ("labels", "cache/probe", {"pipeline": "list get put", "operator": ALL, "reader": "list"}),
        ("labels", "work/probe", {"pipeline": ALL, "operator": ALL, "reader": "list"}),
    ],
)
def test_the_policies_give_each_user_only_its_rights(stack, bucket, key, rights):
    admin, place = stack.s3("admin"), {"Bucket": bucket, "Key": key}
    for who in ("pipeline", "operator", "uploader", "reader", "nobody"):
        s3, allowed = stack.s3(who), []
        admin.put_object(**place, Body=b".")
        calls = {
            "list": (s3.list_objects_v2, {"Bucket": bucket, "Prefix": key}),
            "get": (s3.get_object, place),
            "put": (s3.put_object, place | {"Body": b"."}),
            "delete": (s3.delete_object, place),
            "drop": (s3.delete_bucket, {"Bucket": bucket}),
            "unprotect": (s3.delete_bucket_policy, {"Bucket": bucket}),
        }
        for name, (call, arguments) in calls.items():
            with suppress(ClientError):
                call(**arguments)
                allowed.append(name)
        assert " ".join(allowed) == rights.get(who, ""), who
    admin.delete_object(**place)


def test_the_operator_has_the_rights_for_its_commands(deployed, finished_run):
    def files():
        listing = deployed.s3("admin").list_objects_v2(Bucket="labels")["Contents"]
        return [item["Key"] for item in listing if "sim-1" in item["Key"]]

    def operate(command, *options):
        deployed.run("operator", "splatlabel", command, "s3://labels", *options)

    operate("snapshot", "kept")
    operate("retract", "--log", "sim-1")
    assert "labels/sim-1.parquet" not in files()
    operate("restore", "--snapshot", "kept")
    assert "labels/sim-1.parquet" in files()
    operate("collect", "--keep-days", "0")
    operate("forget", "--log", "sim-1", "--yes")
    assert files() == ["forgotten/sim-1.json"]


def test_the_files_agree_with_each_other():
    def load(name):
        return yaml.safe_load((INFRA / name).read_text())

    version = tomllib.loads((INFRA.parent / "pyproject.toml").read_text())["project"]["version"]
    values, cluster = load("kubernetes/dagster-values.yaml"), load("kubernetes/ray-cluster.yaml")["spec"]
    (deployment,), (workers,) = values["dagster-user-deployments"]["deployments"], cluster["workerGroupSpecs"]
    (image,) = load("kubernetes/kustomization.yaml")["images"]
    assert (deployment["image"]["repository"], deployment["image"]["tag"]) == (image["newName"], version)
    assert image["newTag"] == version
    assert load("compose/compose.yaml")["x-splatlabel"]["image"] == f"splatlabel:{version}"
    assert f"ray=={cluster['rayVersion']}" in (INFRA / "constraints.txt").read_text().split()
    compute = load_settings(str(INFRA / "kubernetes/settings.yaml")).compute
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert compute.workers == workers["maxReplicas"]
    assert (compute.cpus_per_worker, compute.gpus_per_worker) == (int(limits["cpu"]), int(limits["nvidia.com/gpu"]))
