"""What a check reports."""

from dataclasses import dataclass, field

NAMES = {
    "schema": "The tables have the documented columns, valid values, and one box for each track and frame",
    "sizes_and_motion": "Accepted boxes have sizes and speeds that their class can have",
    "sensor_gaps": "No sensor falls silent, and no file is lost",
    "camera_lidar": "Each camera agrees with the LiDAR in direction and in time",
    "drift": "The labels' statistics are like those of earlier logs",
}


@dataclass(frozen=True)
class Check:
    name: str  # a key of NAMES
    passed: bool
    holds_back: bool  # a failure that does not is a warning
    message: str
    figures: dict[str, float] = field(default_factory=dict)
    conclusive: bool = True  # false where it passed only for want of evidence
