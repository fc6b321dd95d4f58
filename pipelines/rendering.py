"""`splatlabel render`: pictures and videos of a published scene."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from numpy import ndarray

from ..models.devices import best_device
from ..models.geometry import Pose
from ..models.reconstruct.assets import View
from ..models.reconstruct.painter import Painter
from ..models.render import rendering_device
from ..models.views.pictures import pixels_of
from ..storage.errors import BadInput
from ..storage.images import encode_image
from ..storage.output import Output, file_name
from ..storage.scenes.stored import SLACK_NS, StoredScene
from ..storage.store import Store
from ..storage.user_files.views import WantedView
from .scratch import scratch_folder


class Renderer:
    """Draws one log's current scene, and holds one piece of it in memory at a time."""

    def __init__(self, out: str | Path, log_id: str | None = None) -> None:
        output = Output(out)
        log_ids = [log_id] if log_id else output.log_ids()
        if len(log_ids) > 1:
            raise BadInput(
                f"{output.store.address}: has {len(log_ids)} logs; name one with --log, such as {log_ids[0]}"
            )
        self.scene = StoredScene(output, output.current(log_ids)[0])
        self.device = rendering_device(best_device())
        self._painters: dict[str, Painter] = {}

    def painter(self, time_ns: int) -> Painter:
        if (name := self.scene.piece_name(time_ns)) not in self._painters:
            self._painters.clear()
            self._painters[name] = Painter(self.scene.piece(name), self.device)
        return self._painters[name]

    def picture(
        self, camera: str | None, time_ns: int, world_from_camera: Pose, intrinsics: ndarray, width: int, height: int
    ) -> UInt8[ndarray, "height width 3"]:
        painter = self.painter(time_ns)
        pose = painter.route.scene_from_world(time_ns) @ world_from_camera
        view = View(_known(painter, camera or ""), time_ns, pose, intrinsics, width, height)
        return pixels_of(painter.paint(view)[0])


def _known(painter: Painter, camera: str) -> str:
    names = painter.piece.cameras
    if camera in names:
        return camera
    return next((name for name in names if name.casefold() == camera.strip().casefold()), camera)


def render_views(renderer: Renderer, views: Sequence[WantedView], file: str, to: Store) -> Iterator[str]:
    """The name of each picture as it is written. No picture is, if one view lies outside the log."""
    for view in views:
        try:
            renderer.scene.piece_name(view.timestamp_ns)
        except BadInput as error:
            raise BadInput(f"{file}: view {view.name}: {error}") from error
    for view in sorted(views, key=lambda view: view.timestamp_ns):
        pixels = renderer.picture(view.camera, view.timestamp_ns, view.pose, view.matrix, view.width, view.height)
        name = f"{view.name}.png"
        to.write(name, encode_image(pixels, name, compress_level=1))
        yield name


def render_video(
    renderer: Renderer, camera: str | None, offset_m: Sequence[float], fps: float, width: int, to: Store
) -> str:
    """Along the driven path, moved forward, left and up by the offset. By default the camera that looks most ahead."""
    import cv2

    scene = renderer.scene
    if not scene.document.fitted:
        raise BadInput(f"{scene.version.log_id}: has no fitted scene; run `splatlabel reconstruct` first")
    times_ns = np.arange(
        scene.document.frames[0].timestamp_ns, scene.document.frames[-1].timestamp_ns + 1, round(1e9 / fps)
    )
    first = renderer.painter(scene.from_ns + SLACK_NS)
    looks = first.piece.cameras
    name = _known(first, camera) if camera else max(looks, key=lambda each: looks[each].ego_from_camera[0, 2])
    if name not in looks:
        raise BadInput(f"{scene.version.log_id}: no camera is called {name}; the rig has {', '.join(looks)}")
    unit, mount = looks[name].intrinsics, looks[name].ego_from_camera.copy()
    mount[:3, 3] += offset_m
    size = width // 2 * 2, round(width * unit[0, 0] / unit[1, 1] / 2) * 2  # the codec needs even sides
    with scratch_folder() as scratch:
        writer = cv2.VideoWriter(str(scratch / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), fps, size)
        for time_ns in times_ns.tolist():
            painter = renderer.painter(time_ns)
            view = View(name, time_ns, painter.route.ego_at(time_ns) @ mount, unit, 1, 1).resized(*size)
            writer.write(pixels_of(painter.paint(view)[0])[..., ::-1].copy())
        writer.release()
        to.write(f"{file_name(name)}.mp4", (scratch / "video.mp4").read_bytes())
    return to.url(f"{file_name(name)}.mp4")
