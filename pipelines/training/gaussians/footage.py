"""A log's reduced images with their poses, depths and neighbours, kept on disk for `train gaussians`."""

from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ....models.drive import DriveLog
from ....models.feedforward.network import Picture
from ....models.feedforward.objective import Lesson
from ....models.propose.scanning import scan_log
from ....models.propose.scans import frame_points
from ....models.reconstruct.assets import View
from ....models.reconstruct.photos import Depths, depths_in, reduced_pixels
from ....models.saving import replacing
from ....models.video.shots import choose_partners, choose_stations
from ....models.views.pictures import size_with

_HELD_OUT_SHARE = 0.15  # at the end of each log


def write_footage(log: DriveLog, megapixels: float, path: Path) -> None:
    """Depths are the frame's LiDAR's, or else those triangulated from the video."""
    scans, stations = scan_log(log, {}), choose_stations(log.frames)
    partners, first_held = choose_partners([log.frames[i] for i in stations]), (1 - _HELD_OUT_SHARE) * len(stations)
    keys = [(at, image.sensor) for at, index in enumerate(stations) for image in log.frames[index].images]
    numbers, tensors = {key: number for number, key in enumerate(keys)}, dict[str, torch.Tensor]()
    for at, index in enumerate(stations):
        scan = scans[index]
        swept = frame_points(log, log.frames[index], scan.scene_from_world)[0]
        for place, (image, pose) in enumerate((view.image, view.camera_from_scene) for view in scan.views):
            view = View(image.sensor, 0, np.linalg.inv(pose), image.intrinsics, image.width, image.height)
            view = view.resized(*size_with(megapixels * 1e6, (image.width, image.height), may_grow=True))
            points = swept if scan.has_lidar else scan.landmarks.place_m[scan.landmarks.image == place]
            depths = depths_in(view, points, torch.device("cpu"), unhidden=scan.has_lidar)
            others = [(other, image.sensor) for other in partners[at][0] if other < first_held]
            parts = vars(depths) | {
                "pixels": reduced_pixels(log, image, view),
                "intrinsics": torch.tensor(view.intrinsics),
                "poses": torch.tensor(np.array([image.ego_from_sensor, view.scene_from_camera])),
                "neighbours": torch.tensor([numbers[key] for key in others if key in numbers], dtype=torch.int64),
            }
            tensors |= {f"{numbers[at, image.sensor]}/{name}": value for name, value in parts.items()}
    held = torch.tensor([at >= first_held for at, _ in keys], dtype=torch.bool)
    with replacing(path) as partial:
        save_file(tensors | {"held_out": held}, partial)


def held_out(path: Path) -> list[bool]:
    """For each image of a log."""
    with safe_open(path, "pt") as file:
        return list(file.get_tensor("held_out").tolist())


def read_lesson(path: Path, number: int, device: torch.device) -> Lesson:
    with safe_open(path, "pt") as file:

        def posed(of: int) -> tuple[Picture, np.ndarray]:
            pixels, intrinsics, poses = (file.get_tensor(f"{of}/{name}") for name in ("pixels", "intrinsics", "poses"))
            return Picture(pixels.to(device) / 255, intrinsics.numpy(), poses[0].numpy()), poses[1].numpy()

        picture, scene_from_camera = posed(number)
        ego_from_scene = picture.ego_from_camera @ np.linalg.inv(scene_from_camera)
        others = map(posed, file.get_tensor(f"{number}/neighbours").tolist())
        depths = Depths(*(file.get_tensor(f"{number}/{name}").to(device) for name in ("pixel", "depth_m")))
        return Lesson(picture, depths, [(other, ego_from_scene @ pose) for other, pose in others])
