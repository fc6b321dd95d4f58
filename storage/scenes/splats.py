"""A scene as files: PLYs in the layout of 3D Gaussian Splatting, and a JSON document that places them in time."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy import ndarray
from pydantic import Field
from scipy.spatial.transform import Rotation
from scipy.special import expit, logit

from ...models.drive import DriveLog
from ...models.geometry import pose_from
from ...models.reconstruct.assets import Track
from ...models.scene import Boxes, Gaussians, Scene, Splats
from ..records import FORMAT_VERSION, Document, Part

SCENE = "scene.json"
SH_DC = 0.5 / np.sqrt(np.pi)  # the spherical harmonic of degree 0
PROPERTIES = "x y z f_dc_0 f_dc_1 f_dc_2 opacity scale_0 scale_1 scale_2 rot_0 rot_1 rot_2 rot_3".split()  # noqa: SIM905
TINY = 1e-6  # keeps logarithms and logits finite


class SceneFrame(Part):
    timestamp_ns: int
    is_key: bool
    scene_from_ego: list[float]


class SceneObject(Part):
    """Each list has an item for every frame that the object is in."""

    track_uuid: str
    category: str
    file: str | None
    frame: list[int]
    translation_m: list[list[float]]
    rotation_wxyz: list[list[float]]
    size_m: list[list[float]]
    score: list[float]


class FittedPiece(Part):
    file: str  # a scene file of its own
    from_ns: int
    until_ns: int


class SceneCamera(Part):
    """See `CameraLook`. Matrices are flat, row by row."""

    ego_from_camera: list[float]
    intrinsics: list[float]
    focal_px: float
    timestamp_ns: list[int]
    state: list[list[float]]
    shading: list[list[list[float]]]
    ego: str | None


class SceneFile(Document):
    log_id: str
    version_id: str
    origin_m: list[float]
    ground: str | None
    background: str | None
    frames: list[SceneFrame]
    objects: list[SceneObject]
    fitted: list[FittedPiece] = Field(default_factory=list)
    # Only a fitted piece has these.
    sky: str | None = None
    cameras: dict[str, SceneCamera] = Field(default_factory=dict)
    deformation: str | None = None

    def encode(self) -> bytes:
        return self.model_dump_json(
            exclude=set(type(self).model_fields) - self.model_fields_set - {"format_version"}
        ).encode()


def encode_ply(gaussians: Gaussians) -> bytes:
    """Viewers expect colours as spherical harmonics, opacities as logits and scales as logarithms."""
    columns = [
        gaussians.mean_m,
        (gaussians.rgb - 0.5) / SH_DC,
        logit(np.clip(gaussians.opacity, TINY, 1 - TINY))[:, None],
        np.log(np.maximum(gaussians.scale_m, TINY)),
        gaussians.rotation_wxyz,
    ]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment splatlabel format version {FORMAT_VERSION}",
        f"element vertex {len(gaussians)}",
        *(f"property float {name}" for name in PROPERTIES),
        "end_header\n",
    ]
    return "\n".join(header).encode() + np.concatenate(columns, axis=1, dtype="<f4").tobytes()


def decode_ply(data: bytes) -> Gaussians:
    """Reads what `encode_ply` writes."""
    header, _, body = data.partition(b"end_header\n")
    found = re.match(
        rb"ply\nformat binary_little_endian 1.0\ncomment splatlabel format version (\d+)\nelement vertex (\d+)\n",
        header,
    )
    if not found:
        raise ValueError("is not a PLY that splatlabel wrote")
    if int(found[1]) > FORMAT_VERSION:
        raise ValueError(f"format version {int(found[1])} needs a newer splatlabel")
    if len(body) != int(found[2]) * 4 * len(PROPERTIES):
        raise ValueError(f"is damaged: {len(body):,} bytes are not {int(found[2]):,} Gaussians")
    rows = np.frombuffer(body, "<f4").reshape(-1, len(PROPERTIES))
    mean, dc, opacity, scale, rotation = np.split(rows, [3, 6, 7, 10], 1)
    if not (np.abs(rows) < 1e9).all() or (np.abs(scale) > 30).any() or not rotation.any(1).all():
        raise ValueError("is damaged: it holds a value that no Gaussian has")
    return Gaussians(mean, np.exp(scale), rotation, expit(opacity[:, 0]), 0.5 + np.float32(SH_DC) * dc)


def scene_from_boxes(splats: Splats, boxes: Boxes) -> ndarray:
    ego_from_box = pose_from(Rotation.from_rotvec(boxes.yaw_rad[:, None] * [0, 0, 1]), boxes.centre_m)
    return np.asarray(splats.scene_from_ego[boxes.frame] @ ego_from_box)


def rounded(values: ndarray) -> list:
    return list(np.round(values.astype(float), 6).tolist())


def scene_object(track_uuid: str, track: Track, file: str | None) -> SceneObject:
    poses = track.scene_from_box
    return SceneObject(
        track_uuid=track_uuid,
        category=track.category,
        file=file,
        frame=track.frame.tolist(),
        translation_m=rounded(poses[:, :3, 3]),
        rotation_wxyz=rounded(Rotation.from_matrix(poses[:, :3, :3]).as_quat(scalar_first=True)),
        size_m=rounded(track.size_m),
        score=rounded(track.score),
    )


def scene_files(
    log: DriveLog, version_id: str, scene: Scene, track_uuids: Mapping[int, str]
) -> Iterator[tuple[str, bytes]]:
    """Names and contents. A part without Gaussians has no file, because viewers refuse an empty PLY."""
    splats = scene.splats
    parts = {"ground": splats.ground, "background": splats.background}
    parts |= {f"objects/{track_uuids[track]}": gaussians for track, gaussians in splats.objects.items()}
    files = {part: f"{part}.ply" for part, gaussians in parts.items() if len(gaussians)}
    yield from ((file, encode_ply(parts[part])) for part, file in files.items())
    objects = []
    for track in np.unique(scene.boxes.track).tolist():
        boxes = scene.boxes[scene.boxes.track == track]
        boxes = boxes[np.argsort(boxes.frame)]
        path = Track(str(boxes.category[0]), boxes.frame, scene_from_boxes(splats, boxes), boxes.size_m, boxes.score)
        objects.append(scene_object(track_uuids[track], path, files.get(f"objects/{track_uuids[track]}")))
    document = SceneFile(
        log_id=log.log_id,
        version_id=version_id,
        origin_m=splats.origin_m.tolist(),
        ground=files.get("ground"),
        background=files.get("background"),
        frames=[
            SceneFrame(timestamp_ns=frame.timestamp_ns, is_key=frame.is_key, scene_from_ego=pose.ravel().tolist())
            for frame, pose in zip(log.frames, splats.scene_from_ego, strict=True)
        ],
        objects=objects,
    )
    yield SCENE, document.encode()
