"""The model's scene before the filter, from which another threshold or calibration makes a version with no model."""

import io
import json
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from zipfile import BadZipFile

import numpy as np

from ...models.checks import Check
from ...models.scene import Boxes, Gaussians, Scene, Splats
from ...models.table import Table
from ..errors import BadInput, reading
from ..output import work_folder
from ..records import FORMAT_VERSION
from ..store import Store


@dataclass(frozen=True)
class RawScene:
    scene: Scene
    agreement: Check
    cameras: list[str]  # those that gave 2D evidence


def scene_file(log_id: str, scene_key: str) -> str:
    return f"{work_folder(log_id)}/scenes/{scene_key}.npz"


def save_scene(store: Store, key: str, raw: RawScene) -> int:
    """Returns its size."""
    splats = raw.scene.splats
    tables: dict[str, Table] = {"boxes": raw.scene.boxes, "ground": splats.ground, "background": splats.background}
    tables |= {str(track): gaussians for track, gaussians in splats.objects.items()}
    arrays = {f"{part}.{name}": column for part, table in tables.items() for name, column in table.columns().items()}
    about = {"format_version": FORMAT_VERSION, "agreement": asdict(raw.agreement), "cameras": raw.cameras}
    arrays["about"] = np.array(json.dumps(about | {"tracks": list(map(int, splats.objects))}))
    arrays |= {"origin_m": splats.origin_m, "scene_from_ego": splats.scene_from_ego}
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    store.write(key, buffer.getvalue())
    return buffer.tell()


def load_scene(store: Store, key: str) -> RawScene | None:
    """A damaged file, or one in another format, is a miss."""
    with suppress(BadInput, BadZipFile, EOFError), reading(key):
        arrays = np.load(io.BytesIO(store.read(key)), allow_pickle=False)
        about = json.loads(str(arrays["about"]))

        def gaussians(part: object) -> Gaussians:
            return Gaussians(**{field.name: arrays[f"{part}.{field.name}"] for field in fields(Gaussians)})

        if about["format_version"] == FORMAT_VERSION:
            boxes = Boxes(**{field.name: arrays[f"boxes.{field.name}"] for field in fields(Boxes)})
            parts = gaussians("ground"), gaussians("background"), {track: gaussians(track) for track in about["tracks"]}
            splats = Splats(arrays["origin_m"], arrays["scene_from_ego"], *parts)
            return RawScene(Scene(boxes, splats), Check(**about["agreement"]), about["cameras"])
    return None
