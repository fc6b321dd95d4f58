"""A scene as files: PLYs in the layout of 3D Gaussian Splatting, and a JSON document that places them in time."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation
from scipy.special import logit

from ..models.drive import DriveLog
from ..models.geometry import pose_from
from ..models.scene import Boxes, Gaussians, Scene, Splats
from .records import FORMAT_VERSION, Document, Part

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


class SceneFile(Document):
    log_id: str
    version_id: str
    origin_m: list[float]
    ground: str | None
    background: str | None
    frames: list[SceneFrame]
    objects: list[SceneObject]

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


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


def scene_from_boxes(splats: Splats, boxes: Boxes) -> ndarray:
    ego_from_box = pose_from(Rotation.from_rotvec(boxes.yaw_rad[:, None] * [0, 0, 1]), boxes.centre_m)
    return np.asarray(splats.scene_from_ego[boxes.frame] @ ego_from_box)


def _rounded(values: ndarray) -> list:
    return list(np.round(values.astype(float), 6).tolist())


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
        poses = scene_from_boxes(splats, boxes)
        objects.append(
            SceneObject(
                track_uuid=track_uuids[track],
                category=str(boxes.category[0]),
                file=files.get(f"objects/{track_uuids[track]}"),
                frame=boxes.frame.tolist(),
                translation_m=_rounded(poses[:, :3, 3]),
                rotation_wxyz=_rounded(Rotation.from_matrix(poses[:, :3, :3]).as_quat()[:, [3, 0, 1, 2]]),
                size_m=_rounded(boxes.size_m),
                score=_rounded(boxes.score),
            )
        )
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
    yield "scene.json", document.encode()
