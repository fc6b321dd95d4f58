"""What a log will cost, at the rates that this output's earlier logs had."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from ...storage.ledger import Run
from ..runners.task import Outcome

# For a new output: those of nuScenes' scene-0103 on one CPU core without bfloat16.
FIRST_RATES = {"image_s": 2.5, "frame_s": 0.6, "filter_s": 0.03, "written": 1e6, "frames": 6e-7, "images": 4e-6}
FILTER_STAGES = ("filter", "publish")


@dataclass(frozen=True)
class Rates:
    image_s: float  # to detect one
    frame_s: float  # for all other stages
    filter_s: float  # for a frame whose scene is stored
    written: float  # bytes for a frame
    frames: float  # in a byte of a recording
    images: float  # likewise

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Rates":
        """Medians, because the first log on each worker also pays for loading the models."""
        seen: dict[str, list[float]] = {name: [] for name in FIRST_RATES}
        for run in (run for run in runs if "propose" in run.seconds and run.amounts.get("read_bytes")):
            seconds, (frames, images, read) = run.seconds, (run.amounts[n] for n in ("frames", "images", "read_bytes"))
            seen["frame_s"].append((sum(seconds.values()) - seconds.get("observe", 0)) / frames)
            seen["filter_s"].append(sum(seconds[stage] for stage in FILTER_STAGES) / frames)
            seen["written"].append(run.amounts["written_bytes"] / frames)
            seen["frames"].append(frames / read)
            if images:
                seen["image_s"].append(seconds["observe"] / images)
                seen["images"].append(images / read)
        return cls(**{name: median(seen[name] or [first]) for name, first in FIRST_RATES.items()})

    def planned(self, log_id: str, why: str, frames: int, images: int, read_bytes: int, only_filter: bool) -> Outcome:
        seconds = {"filter": frames * self.filter_s} if only_filter else {"models": frames * self.frame_s}
        amounts = {"frames": frames, "images": images, "read_bytes": read_bytes}
        amounts["written_bytes"] = round(frames * self.written)
        return Outcome(log_id, "planned", why, seconds=seconds | {"observe": images * self.image_s}, amounts=amounts)
