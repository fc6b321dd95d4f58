"""Where logs come from and go to, and with which settings."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dagster import ConfigurableResource, Failure
from pydantic import Field

from ..pipelines.plan import Request
from ..pipelines.settings import load_settings
from ..storage.errors import BadInput, redacted
from ..storage.store import check_address


class Labeler(ConfigurableResource):
    """The options of `splatlabel label`. Credentials come from the environment, never from here."""

    source: str = Field(default="", description="Drive logs: a folder or s3://...")
    out: str = Field(default="", description="A folder or s3://...")
    cache: str | None = Field(default=None, description="For 2D detections; by default OUT/cache")
    config: str | None = Field(default=None, description="Settings in YAML")
    preset: str = "default"
    sensors: str | None = Field(
        default=None, description="`camera` leaves the LiDAR out; by default as in the settings"
    )
    detections: str | None = Field(default=None, description="Your own 2D boxes in COCO format")
    proposals: str | None = Field(default=None, description="Your own 3D boxes")
    ray: str | None = Field(default=None, description="A Ray cluster; by default each run starts a local Ray")

    @classmethod
    def from_environment(cls) -> "Labeler":
        """Each field is read from SPLATLABEL_ and its name in capitals. The UI shows them, so none may be a secret."""
        values = {name: os.environ.get(f"SPLATLABEL_{name.upper()}") for name in cls.model_fields}
        return cls(**{name: check_address(value) for name, value in values.items() if value})

    def request(self, **options: Any) -> Request:
        if not self.source or not self.out:
            raise BadInput("set SPLATLABEL_SOURCE and SPLATLABEL_OUT, or configure the labeler resource")
        overrides = {"sampling": {"sensors": self.sensors}, "compute": {"ray_address": self.ray}}
        settings = load_settings(self.config, self.preset, overrides)
        files: dict[str, Any] = {"cache": self.cache, "detections": self.detections, "proposals": self.proposals}
        return Request(self.source, self.out, settings, **(files | options))


@contextmanager
def plain_failures() -> Iterator[None]:
    """What a user can mend is shown by its message alone."""
    try:
        yield
    except (BadInput, OSError) as error:
        raise Failure(redacted(error)) from None
