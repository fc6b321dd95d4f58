"""`splatlabel evaluate --scenes`: how well fitted scenes show the source's images, and views beside the path."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from scipy.spatial import KDTree

from ...models.detector import Detector
from ...models.drive import DriveLog, Sweep
from ...models.reconstruct import metrics
from ...models.reconstruct.assets import View
from ...models.reconstruct.losses import Picture
from ...models.reconstruct.novel import moving_mask
from ...models.reconstruct.painter import Painter
from ...models.reconstruct.photos import Photo, take_photos
from ...models.reconstruct.stereo import rays_of
from ...models.views.pictures import pixels_of
from ...storage.errors import BadInput
from ...storage.evaluations import SCENES, scene_sheet
from ...storage.hub import model_folder
from ...storage.images import encode_image
from ...storage.published import Published
from ...storage.records import FORMAT_VERSION, Version
from ...storage.store import Store
from ...storage.user_files.lanes import read_lanes
from ..rendering import Renderer
from ..scratch import scratch_folder
from ..stages.ingest import check_captures, take_inventory
from .perception import InceptionFeatures, Lpips

DEPTH_RANGE_M = 60.0
_ON_GROUND_M, _ROWS_SHOWN = 0.15, 6
KINDS = ("fitted", "withheld", "shifted", "photos")
COLUMNS = ("views", "PSNR", "SSIM", "LPIPS", "FID", "moving PSNR", "depth RMSE", "NTA-IoU", "NTL-IoU")


@dataclass(frozen=True)
class SceneTest:
    source: str | None  # may have frames that the labelled log lacked
    shift_m: float
    samples: int  # views of each kind for the metrics that need a network
    lanes: str | None
    detector: str


class Networks:
    """Each is None if its weights cannot be had, and `missing` says why."""

    def __init__(self, test: SceneTest, device: torch.device) -> None:
        self.missing: list[str] = []

        def load(metric: str, make: Callable[[], Any]) -> Any:
            try:
                return make() if test.samples else None
            except BadInput as error:
                self.missing.append(f"{metric} was not measured: {error}")
                return None

        self.lpips = load("LPIPS", lambda: Lpips(device))
        self.inception = load("FID", lambda: InceptionFeatures(device))
        self.detector = load("NTA-IoU", lambda: Detector(str(model_folder(test.detector)), device))


class LogTest:
    """`seen` collects the values of each kind of view."""

    def __init__(self, renderer: Renderer, test: SceneTest, networks: Networks) -> None:
        self.renderer, self.test, self.networks, self.labelled = renderer, test, networks, renderer.scene.piece()
        self.seen: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self.rows: dict[str, list[ndarray]] = defaultdict(list)
        self.paint_m = None
        if test.lanes:
            xy = metrics.paint_patches(*read_lanes(test.lanes)) - self.labelled.route.origin_m[0, :2]
            self.ground = KDTree(self.labelled.ground.mean_m[:, :2])
            self.paint_m = np.dstack([xy, self._ground_height(xy)])

    def _ground_height(self, xy: ndarray) -> ndarray:
        return np.asarray(self.labelled.ground.mean_m[self.ground.query(xy)[1], 2])

    def _lanes(self, values: dict[str, list[Any]], view: View, picture: Picture, depth_m: torch.Tensor) -> None:
        if self.paint_m is not None:
            places = (rays_of(view, depth_m.device) * depth_m[..., None]).cpu().numpy() + view.scene_from_camera[:3, 3]
            on_ground = np.abs(places[..., 2] - self._ground_height(places[..., :2])) < _ON_GROUND_M
            found, true = metrics.lane_masks(
                view, picture, torch.from_numpy(on_ground).to(depth_m.device), depth_m, self.paint_m
            )
            values["lanes"].append([(found & true).sum(), (found | true).sum()])

    def _by_networks(self, values: dict[str, list[Any]], view: View, picture: Picture, photo: Photo) -> None:
        networks = self.networks
        if networks.inception:
            values["features"].append([networks.inception(picture), networks.inception(photo.colour)])
        self._agents(values, view, picture)

    def _agents(self, values: dict[str, list[Any]], view: View, picture: Picture) -> None:
        if self.networks.detector and len(boxes := metrics.vehicles_in(view, self.labelled)):
            values["NTA-IoU"] += metrics.agent_overlaps(boxes, self.networks.detector([pixels_of(picture)])[0]).tolist()

    def _on_path(self, kind: str, painter: Painter, photo: Photo, is_sample: bool) -> Picture:
        (picture, rendering), true, values = painter.paint(photo.view), photo.colour, self.seen[kind]
        picture, near = (picture * 255).round() / 255, photo.depths.depth_m < DEPTH_RANGE_M
        squared = (picture - true).square().mean(0).cpu().numpy()
        values["PSNR"].append(metrics.psnr(squared.mean()))
        values["SSIM"].append(metrics.ssim(picture, true))
        moving = squared[moving_mask(photo.view, painter.motion)]
        # A return that is shown as sky counts as if it were shown at twice the range of the comparison.
        depth_m = rendering.depth_m.clamp(max=2 * DEPTH_RANGE_M).flatten()[photo.depths.pixel]
        values["moving"].append([moving.sum(), len(moving)])
        values["depth"].append([float((depth_m - photo.depths.depth_m)[near].square().sum()), int(near.sum())])
        self._lanes(values, photo.view, picture, rendering.depth_m)
        if is_sample:
            self._by_networks(values, photo.view, picture, photo)
            if self.networks.lpips:
                values["LPIPS"].append(self.networks.lpips(picture, true))
        return picture

    def add(self, kind: str, photo: Photo, is_sample: bool, side: int) -> None:
        painter = self.renderer.painter(photo.view.time_ns)
        shown = [photo.colour, self._on_path(kind, painter, photo, is_sample)]
        is_shown = len(self.rows[kind]) < _ROWS_SHOWN
        if self.test.shift_m:
            view = photo.view.moved(painter.route.ego_at(photo.view.time_ns)[:3, 1] * side * self.test.shift_m)
            (picture, rendering), values = painter.paint(view), self.seen["shifted"]
            values["views"].append(1)
            self._lanes(values, view, picture, rendering.depth_m)
            shown.append(picture)
            if is_sample and kind == "fitted":
                self._by_networks(values, view, picture, photo)
        if is_sample and kind == "fitted":  # what the detector makes of a perfect render
            self.seen["photos"]["views"].append(1)
            self._agents(self.seen["photos"], photo.view, photo.colour)
        if is_shown and (is_sample or not self.test.samples):
            self.rows[kind].append(pixels_of(torch.cat(shown, 2)))

    def run(self, log: DriveLog) -> None:
        scene, route, kinds = self.renderer.scene, self.labelled.route, {}
        for image in (image for frame in log.frames for image in frame.images):
            if scene.from_ns <= image.timestamp_ns <= scene.until_ns:
                kinds[image.sensor, image.timestamp_ns] = "withheld"
        kinds |= dict.fromkeys(kinds.keys() & scene.fitted_images(), "fitted")
        rng, samples = np.random.default_rng(0), set()
        for kind in ("fitted", "withheld"):
            own = [key for key in kinds if kinds[key] == kind]
            samples |= {own[index] for index in rng.permutation(len(own))[: self.test.samples]}
        megapixels = (scene.version.fit or {})["megapixels"]
        for photo in take_photos(log, route, megapixels, self.renderer.device, unhidden=False):
            if (key := (photo.view.camera, photo.view.time_ns)) in kinds:
                self.add(kinds[key], photo, key in samples, int(rng.choice([-1, 1])))

    def figures(self) -> dict[str, dict[str, float | None]]:
        def ratio(pairs: list[Any]) -> float | None:
            part, whole = np.reshape(pairs, (-1, 2)).sum(0)
            return float(part / whole) if whole else None

        table = {}
        for kind, values in sorted(self.seen.items(), key=lambda item: KINDS.index(item[0])):
            row: dict[str, Any] = {name: float(np.mean(values[name])) if values[name] else None for name in COLUMNS}
            moving, depth, features = ratio(values["moving"]), ratio(values["depth"]), np.array(values["features"])
            table[kind] = row | {
                "views": len(values["PSNR"] or values["views"]),
                "FID": metrics.frechet_distance(*features.transpose(1, 0, 2)) if len(features) > 1 else None,
                "moving PSNR": None if moving is None else metrics.psnr(moving),
                "depth RMSE": None if depth is None else depth**0.5,
                "NTL-IoU": ratio(values["lanes"]),
            }
        return table

    def picture(self) -> bytes:
        """In each row a photo, its render and the shifted render; first fitted views, and then withheld ones."""
        rows = [row for kind in ("fitted", "withheld") for row in self.rows[kind]]
        sheet = np.vstack(
            [np.pad(row, ((0, 2), (0, max(r.shape[1] for r in rows) - row.shape[1]), (0, 0))) for row in rows]
        )
        return encode_image(sheet, "sheet.jpg", quality=90)


def _log_to_compare(version: Version, published: Published, scratch: Path) -> DriveLog:
    """With the source's sweeps at its keyframes, also those that labeling was told to leave out."""
    log = published.source(version).pending(version.origin.log_id).read(scratch)
    log = log.only(lambda capture: capture.path not in version.files.lost)
    if version.settings["sampling"].get("sensors") != "camera":
        return log
    whole = published.source(version, sensors="all").pending(version.origin.log_id).read(scratch)
    swept = whole.only(lambda capture: isinstance(capture, Sweep))
    swept = replace(swept, frames=tuple(frame for frame in swept.frames if frame.is_key))
    lost = take_inventory(list(check_captures(swept, None))).lost
    sweeps = {frame.timestamp_ns: tuple(s for s in frame.sweeps if s.path not in lost) for frame in swept.frames}
    frames = tuple(replace(frame, sweeps=sweeps.get(frame.timestamp_ns, ())) for frame in log.frames)
    return replace(whole, frames=frames)


def evaluate_scenes(out: str, log_ids: Sequence[str], test: SceneTest, to: Store) -> dict[str, Any]:
    """Writes scenes.json, and a sheet of pictures for each log."""
    published = Published(out, test.source)
    versions = published.output.current(log_ids)
    fitted = [version for version in versions if version.fit]
    if not fitted or (log_ids and fitted != versions):
        unfitted = next(version.log_id for version in versions if not version.fit)
        raise BadInput(f"{unfitted}: has no fitted scene; run `splatlabel reconstruct` first")
    if test.lanes and len(fitted) > 1:
        raise BadInput(f"{test.lanes}: is for one log; name it with --log")
    networks, logs = None, {}
    for version in fitted:
        renderer = Renderer(out, version.log_id)
        networks = networks or Networks(test, renderer.device)
        each = LogTest(renderer, test, networks)
        with scratch_folder() as scratch:
            each.run(_log_to_compare(version, published, scratch))
        if not each.seen:
            raise BadInput(f"{version.log_id}: the source's log of that name has no image within the scene's time")
        logs[version.log_id] = each.figures()
        to.write(scene_sheet(version.log_id), each.picture())
    report = {
        "format_version": FORMAT_VERSION,
        "versions": {version.log_id: version.version_id for version in fitted},
        "shift_m": test.shift_m,
        "logs": logs,
        "not_measured": networks.missing if networks else [],
    }
    to.write(SCENES, json.dumps(report, indent=1).encode())
    return report
