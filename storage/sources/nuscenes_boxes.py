"""Between our boxes and nuScenes' rows, which lie in the world frame and give the width before the length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.drive import DriveLog
from ...models.geometry import angle_of, transform
from ...models.scene import Boxes


def _ego_poses(log: DriveLog, frame: ndarray) -> ndarray:
    return np.asarray(np.stack([f.world_from_ego for f in log.frames])[frame])


def _vectors(rows: Sequence[dict[str, Any]], column: str, width: int) -> ndarray:
    for row in rows:
        if np.shape(row[column]) != (width,) or not np.isfinite(np.array(row[column], float)).all():
            raise ValueError(f"{column} {row[column]} is not {width} finite numbers")
    return np.array([row[column] for row in rows], float).reshape(-1, width)


def boxes_from_rows(
    log: DriveLog, frames: Sequence[int], rows: Sequence[dict[str, Any]], categories: Sequence[str], **known: ndarray
) -> Boxes:
    """Rows have a translation, a size and a rotation. A velocity that is absent or NaN counts as rest."""
    frame = np.array(frames, np.int64)
    ego_from_world = np.linalg.inv(_ego_poses(log, frame))
    size_m = _vectors(rows, "size", 3)[:, [1, 0, 2]]
    if (size_m <= 0).any():
        raise ValueError("a box has a size that is not positive")
    wxyz = _vectors(rows, "rotation", 4)
    heading = Rotation.from_quat(wxyz, scalar_first=True).apply([1.0, 0.0, 0.0]) if rows else np.zeros((0, 3))
    heading = np.einsum("nij,nj->ni", ego_from_world[:, :2, :3], heading)
    velocity = np.array([(row.get("velocity") or (0, 0))[:2] for row in rows], float).reshape(len(rows), 2)
    velocity = np.einsum("nij,nj->ni", ego_from_world[:, :2, :2], np.where(np.isfinite(velocity), velocity, 0.0))
    centre_m = transform(ego_from_world, _vectors(rows, "translation", 3))
    yaw_rad = angle_of(heading)
    return Boxes.of(frame, np.array(categories, str), centre_m, size_m, yaw_rad, velocity_mps=velocity, **known)


def rows_from_boxes(log: DriveLog, boxes: Boxes) -> list[dict[str, Any]]:
    """Translation, size, rotation and velocity of each box."""
    if not len(boxes):
        return []
    world_from_ego = _ego_poses(log, boxes.frame)
    rotation = Rotation.from_matrix(world_from_ego[:, :3, :3]) * Rotation.from_rotvec(
        boxes.yaw_rad[:, None] * [0, 0, 1]
    )
    columns = {
        "translation": transform(world_from_ego, boxes.centre_m),
        "size": boxes.size_m[:, [1, 0, 2]],
        "rotation": rotation.as_quat(scalar_first=True),
        "velocity": np.einsum("nij,nj->ni", world_from_ego[:, :2, :2], boxes.velocity_mps),
    }
    return [{name: column[i].tolist() for name, column in columns.items()} for i in range(len(boxes))]


def submission_meta(camera: bool, lidar: bool) -> dict[str, bool]:
    return {"use_camera": camera, "use_lidar": lidar, "use_radar": False, "use_map": False, "use_external": True}
