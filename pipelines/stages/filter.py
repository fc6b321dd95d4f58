"""Turn raw scores into calibrated ones, and drop what is too doubtful even for review."""

from dataclasses import replace

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.calibration import Calibration
from ...models.geometry import transform
from ...models.scene import Gaussians, Scene
from ...storage.scenes.splats import scene_from_boxes


def check_scene(scene: Scene) -> None:
    """A fault in a model must fail its log, and never reach a reader."""
    boxes, splats = scene.boxes, scene.splats
    for table in (boxes, splats.ground, splats.background, *splats.objects.values()):
        for name, column in table.columns().items():
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                raise ValueError(f"the model gave a {name} that is not finite")
    if (boxes.size_m <= 0).any() or (boxes.score < 0).any() or (boxes.score > 1).any():
        raise ValueError("the model gave a size or a score that is out of range")
    if (boxes.track < 0).any() or len(np.unique([boxes.frame, boxes.track], axis=1).T) < len(boxes):
        raise ValueError("the model gave a box without a track, or one track twice in a frame")


def _placed(gaussians: Gaussians, scene_from_box: ndarray) -> Gaussians:
    turned = Rotation.from_matrix(scene_from_box[:3, :3]) * Rotation.from_quat(
        gaussians.rotation_wxyz, scalar_first=True
    )
    mean_m = transform(scene_from_box, gaussians.mean_m)
    return replace(gaussians, mean_m=mean_m, rotation_wxyz=turned.as_quat(scalar_first=True))


def filter_scene(scene: Scene, calibration: Calibration, floor: float) -> Scene:
    """The Gaussians of a dropped track are real surfaces all the same, so they join the background."""
    check_scene(scene)
    # Rounded as in the tables, so that a reader who applies the threshold gets the same split.
    boxes = replace(scene.boxes, score=calibration(scene.boxes.score).astype(np.float32).astype(float))
    kept, splats = boxes[boxes.score >= min(floor, calibration.threshold)], scene.splats
    objects, background = {}, [splats.background]
    for track, gaussians in splats.objects.items():
        own = boxes[boxes.track == track]
        if track in kept.track:
            objects[track] = gaussians
        elif len(own) and len(gaussians):
            background.append(_placed(gaussians, scene_from_boxes(splats, own)[np.argmax(own.score)]))
    return Scene(kept, replace(splats, objects=objects, background=Gaussians.concatenate(background)))
