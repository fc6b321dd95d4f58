"""Runs the training loop on Ray Train, with a process for each GPU."""

from pathlib import Path

from ...models.denoiser.config import Architecture
from ..cluster import ray_session
from .examples import Examples
from .loop import Schedule, Worker, train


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
    with ray_session(address):
        import ray
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer, get_device, prepare_model

        def work() -> None:
            rank = ray.train.get_context().get_world_rank()
            examples = Examples.concatenate([Examples.load(path) for path in files[rank % len(files) :: workers]])
            train(examples, architecture, schedule, folder, Worker(get_device(), rank, prepare_model), start)

        resources = ray.cluster_resources()
        cpus = max(int(resources["CPU"]) // workers, 1) if address is None else 4
        scaling = ScalingConfig(num_workers=workers, use_gpu="GPU" in resources, resources_per_worker={"CPU": cpus})
        # A worker that dies is replaced, and the loop goes on from the folder's last state.
        run = RunConfig(storage_path=str(folder / "ray"), failure_config=FailureConfig(max_failures=2))
        TorchTrainer(work, scaling_config=scaling, run_config=run).fit()
