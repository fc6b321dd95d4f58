"""Runs the training loop on Ray Train, with a process for each GPU."""

from functools import partial
from pathlib import Path

from ....models.denoiser.config import Architecture
from ...runners.cluster import environment, ray_session
from .examples import Examples
from .loop import Schedule, Worker, train

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # for the workers of a local Ray


def train_on_ray(
    files: list[Path],
    architecture: Architecture,
    schedule: Schedule,
    folder: Path,
    start: Path | None,
    workers: int,
    address: str | None,
) -> None:
    """Each worker holds a share of the files. On a cluster, all nodes must see them and the folder."""
    with environment({} if address else _LOOPBACK), ray_session(address):
        import ray
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer, get_device, prepare_model

        def work() -> None:
            rank = ray.train.get_context().get_world_rank()
            examples = Examples.concatenate([Examples.load(path) for path in files[rank % len(files) :: workers]])
            # Without Gaussian outputs, nothing reads the end of the Gaussians' stream.
            wrap = partial(prepare_model, parallel_strategy_kwargs={"find_unused_parameters": not architecture.joint})
            train(examples, architecture, schedule, folder, Worker(get_device(), rank, wrap), start)

        resources = ray.cluster_resources()
        cpus = max(int(resources["CPU"]) // workers, 1) if address is None else 4
        scaling = ScalingConfig(num_workers=workers, use_gpu="GPU" in resources, resources_per_worker={"CPU": cpus})
        # A worker that dies is replaced, and the loop goes on from the folder's last state.
        run = RunConfig(storage_path=str(folder / "ray"), failure_config=FailureConfig(max_failures=2))
        TorchTrainer(work, scaling_config=scaling, run_config=run).fit()
