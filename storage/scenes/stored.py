"""Reads a version's scene, and writes the pieces that `reconstruct` fitted."""

import io
import posixpath
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import PIL.Image
import safetensors.numpy
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.geometry import pose_from
from ...models.reconstruct.assets import STATE, CameraLook, Piece, Route, Track
from ...models.scene import Gaussians
from ..errors import BadInput, reading
from ..images import encode_image
from ..output import Output, version_folder
from ..records import Version
from .splats import SCENE, SceneCamera, SceneFile, SceneObject, decode_ply, encode_ply, rounded, scene_object
from .spz import encode_spz

FITTED = "fitted"
SLACK_NS = 100_000_000  # a view may lie this far outside the captures' times
_NOTHING = Gaussians(*(np.zeros((0, *shape), np.float32) for shape in ((3,), (3,), (4,), (), (3,))))


def _finite(values: object, *shape: int) -> ndarray:
    array = np.array(values, float).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError("is damaged: it holds a number that is not finite")
    return array


def _track(each: SceneObject, frames: int) -> Track:
    frame, n = np.array(each.frame), len(each.frame)
    if not n or frame[0] < 0 or frame[-1] >= frames or (np.diff(frame) <= 0).any():
        raise ValueError(f"is damaged: the frames of {each.track_uuid} are not those of the scene")
    poses = pose_from(
        Rotation.from_quat(_finite(each.rotation_wxyz, n, 4), scalar_first=True), _finite(each.translation_m, n, 3)
    )
    return Track(each.category, frame, poses, _finite(each.size_m, n, 3), _finite(each.score, n))


def _decode_body(data: bytes) -> ndarray:
    try:
        return np.array(PIL.Image.open(io.BytesIO(data), formats=["PNG"]).convert("RGBA"))
    except (OSError, SyntaxError) as error:
        raise ValueError("is damaged") from error


def _decode_weights(data: bytes) -> dict[str, ndarray]:
    try:
        return safetensors.numpy.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(f"is damaged: {error}") from error


class StoredScene:
    """Whatever is wrong with a file raises BadInput with its address."""

    def __init__(self, output: Output, version: Version) -> None:
        self.output, self.version = output, version
        self.folder = version_folder(version.log_id, version.uncorrected, "splats")
        self.document = self._document(SCENE)
        frames = output.table(version, "frames")
        self._key_ns = frames["timestamp_ns"].to_numpy()
        self._key_places = np.array(frames["world_from_ego"].to_pylist()).reshape(-1, 4, 4)[:, :3, 3]
        sensors = [sensor for row in frames["sensors"].to_pylist() for sensor in row]
        times_ns = [frame.timestamp_ns for frame in self.document.frames] + [each["timestamp_ns"] for each in sensors]
        self.from_ns, self.until_ns = min(times_ns) - SLACK_NS, max(times_ns) + SLACK_NS

    def _address(self, name: str) -> str:
        return self.output.store.url(f"{self.folder}/{name}")

    def _decoded[Content](self, name: str, decode: Callable[[bytes], Content]) -> Content:
        with reading(self._address(name)):
            return decode(self.output.store.read(f"{self.folder}/{name}"))

    def _document(self, name: str) -> SceneFile:
        return self._decoded(name, partial(SceneFile.decode, self._address(name)))

    def _gaussians(self, folder: str, name: str | None) -> Gaussians:
        return _NOTHING if name is None else self._decoded(posixpath.join(folder, name), decode_ply)

    def _route(self, document: SceneFile) -> Route:
        def unpacked(of: SceneFile) -> tuple[ndarray, ndarray]:
            times_ns = np.array([frame.timestamp_ns for frame in of.frames], np.int64)
            if not len(times_ns) or (np.diff(times_ns) <= 0).any():
                raise ValueError("is damaged: its frames are not in the order of time")
            return times_ns, _finite([frame.scene_from_ego for frame in of.frames], len(times_ns), 4, 4)

        (all_ns, all_poses), (times_ns, poses) = unpacked(self.document), unpacked(document)
        origins = self._key_places - all_poses[np.searchsorted(all_ns, self._key_ns), :3, 3]
        known, wanted = self._key_ns - all_ns[0], times_ns - all_ns[0]
        return Route(times_ns, poses, np.stack([np.interp(wanted, known, column) for column in origins.T], 1))

    def _camera(self, folder: str, camera: SceneCamera) -> CameraLook:
        body = self._decoded(posixpath.join(folder, camera.ego), _decode_body) if camera.ego else None
        n = len(camera.timestamp_ns)
        if not n or not camera.focal_px > 0:
            raise ValueError("is damaged: a camera has no times or no focal length")
        mount, intrinsics = _finite(camera.ego_from_camera, 4, 4), _finite(camera.intrinsics, 3, 3)
        states, shading = _finite(camera.state, n, STATE), _finite(camera.shading, 3, len(camera.shading[0]), -1)
        return CameraLook(mount, intrinsics, camera.focal_px, np.array(camera.timestamp_ns), states, shading, body)

    def piece(self, name: str = SCENE) -> Piece:
        """By default the scene that labeling made."""
        document, folder, weights = self._document(name), posixpath.dirname(name), {}
        if document.deformation:
            weights = self._decoded(posixpath.join(folder, document.deformation), _decode_weights)
        files = {each.track_uuid: each.file for each in document.objects if each.file}
        objects = dict(zip(files, self.output.each(partial(self._gaussians, folder), files.values()), strict=True))
        with reading(self._address(name)):
            return Piece(
                self._route(document),
                self._gaussians(folder, document.ground),
                self._gaussians(folder, document.background),
                self._gaussians(folder, document.sky),
                objects,
                {each.track_uuid: _track(each, len(document.frames)) for each in document.objects},
                {key: self._camera(folder, camera) for key, camera in document.cameras.items()},
                weights,
            )

    def fitted_images(self) -> set[tuple[str, int]]:
        """Each as its camera and time."""
        cameras = (item for each in self.document.fitted for item in self._document(each.file).cameras.items())
        return {(name, time_ns) for name, camera in cameras for time_ns in camera.timestamp_ns}

    def piece_name(self, time_ns: int) -> str:
        """Of the piece that shows this time: a fitted one if there are any."""
        if not self.from_ns <= time_ns <= self.until_ns:
            away_s = max(self.from_ns - time_ns, time_ns - self.until_ns) * 1e-9
            raise BadInput(
                f"timestamp_ns {time_ns} lies {away_s:.3g} s outside {self.version.log_id}, "
                f"which lasts from {self.from_ns} to {self.until_ns}"
            )
        pieces = self.document.fitted
        return next((each for each in pieces if time_ns < each.until_ns), pieces[-1]).file if pieces else SCENE


def piece_files(piece: Piece, whole: SceneFile, frames: slice) -> Iterator[tuple[str, bytes]]:
    """Names and contents, the scene file last. Each PLY has its compressed form beside it."""
    parts = {"ground": piece.ground, "background": piece.background, "sky": piece.sky}
    parts |= {f"objects/{name}": gaussians for name, gaussians in piece.objects.items()}
    files = {part: f"{part}.ply" for part, gaussians in parts.items() if len(gaussians)}
    for part, file in files.items():
        yield from ((file, encode_ply(parts[part])), (f"{part}.spz", encode_spz(parts[part])))
    cameras = {}
    for number, (name, look) in enumerate(piece.cameras.items()):
        if look.ego is not None:
            yield f"ego-{number}.png", encode_image(look.ego, "ego.png", compress_level=6)
        cameras[name] = SceneCamera(
            ego_from_camera=look.ego_from_camera.ravel().tolist(),
            intrinsics=look.intrinsics.ravel().tolist(),
            focal_px=look.focal_px,
            timestamp_ns=look.times_ns.tolist(),
            state=rounded(look.states),
            shading=rounded(look.shading),
            ego=None if look.ego is None else f"ego-{number}.png",
        )
    if piece.deformation:
        yield "ntdnet.safetensors", safetensors.numpy.save(piece.deformation)
    fields = {name: files.get(name) for name in ("ground", "background", "sky")} | {
        "frames": whole.frames[frames],
        "objects": [scene_object(name, track, files.get(f"objects/{name}")) for name, track in piece.tracks.items()],
        "fitted": [],
        "cameras": cameras,
        "deformation": "ntdnet.safetensors" if piece.deformation else None,
    }
    yield SCENE, whole.model_copy(update=fields).encode()
