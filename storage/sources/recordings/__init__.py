"""Raw recordings: ROS 1 bags, ROS 2 bags and MCAP files."""

from .source import RecordingSource

__all__ = ["RecordingSource"]
