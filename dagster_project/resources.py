"""Where logs come from and go to, and with which settings."""

import os
from collections.abc import Sequence

from dagster import ConfigurableResource
from pydantic import Field

from ..pipelines.job import LastStage
from ..pipelines.plan import Request, published_id
from ..pipelines.settings import load_settings
from ..storage.sources import open_source


class Labeler(ConfigurableResource):
    """The options of `splatlabel label`. S3 credentials come from the environment, never from here."""

    source: str = Field(default="", description="nuScenes or KITTI raw: a folder or s3://...")
    out: str = Field(default="", description="A folder or s3://...")
    cache: str | None = Field(default=None, description="For 2D detections; by default OUT/cache")
    config: str | None = Field(default=None, description="Settings in YAML")
    preset: str = "default"
    detections: str | None = Field(default=None, description="Your own 2D boxes in COCO format")
    proposals: str | None = Field(default=None, description="Your own 3D boxes")

    @classmethod
    def from_environment(cls) -> "Labeler":
        """Each field is read from SPLATLABEL_ and its name in capitals."""
        values = {name: os.environ.get(f"SPLATLABEL_{name.upper()}") for name in cls.model_fields}
        return cls(**{name: value for name, value in values.items() if value})

    def request(self, log_ids: Sequence[str] = (), until: LastStage = "publish") -> Request:
        if not self.source or not self.out:
            raise ValueError("set SPLATLABEL_SOURCE and SPLATLABEL_OUT, or configure the labeler resource")
        settings = load_settings(self.config, self.preset)
        return Request(
            self.source, self.out, settings, log_ids, self.cache, self.detections, self.proposals, until=until
        )

    def log_ids(self) -> list[str]:
        request = self.request()
        return [published_id(request.settings, log_id) for log_id in open_source(request.source).log_ids()]
