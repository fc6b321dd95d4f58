"""Prints the figures of docs/rerig.md for a real drive with a fitted scene.

    python benchmarks/rerig.py OUT [--views 40] [--pictures DIR] [--no-detector]

The views are drawn as `splatlabel rerig` draws them. The detector sees the same cameras and frames for every rig.
"""

import io
import time
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import torch
from scipy.optimize import linear_sum_assignment
from shared import parser_for
from splatlabel.models.detector import Detector
from splatlabel.models.geometry import overlaps_2d, project, transform
from splatlabel.models.reconstruct.metrics import psnr
from splatlabel.models.reconstruct.photos import view_of
from splatlabel.models.rig import VR_DRIVE, RigChange
from splatlabel.models.taxonomy import CLASSES, FAMILY, VEHICLE
from splatlabel.models.views.visibility import outlines, sevens
from splatlabel.pipelines.settings import load_settings
from splatlabel.storage.export.rerig import NewRig, Rerig
from splatlabel.storage.hub import model_folder
from splatlabel.storage.images import encode_image
from splatlabel.storage.published import Published

RIGS = {"original": RigChange()} | VR_DRIVE
DETECTED_WIDTH, RANGE_M, MIN_SCORE, MIN_IOU = 800, 50.0, 0.5, 0.5
CENTRES = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # from OpenCV's pixel coordinates to ours


class Bench:
    def __init__(self, out):
        published = Published(out)
        (self.version,) = published.versions()
        self.labelled, self.form = published.log(self.version), Rerig(published, "unused", NewRig())
        self.form.open(self.version)
        self.views = [(i, image) for i, frame in enumerate(self.labelled.log.frames) for image in frame.images]

    def changed(self, index, real, change, width):
        self.form.options = NewRig(change=change, width=width)
        images = self.form.images(self.labelled, self.labelled.log.frames[index])
        return next(image for image in images if image.sensor == real.sensor)

    def shoot(self, index, image):
        return self.form.shoot(self.labelled.log.frames[index], image)

    def vehicles(self, index, image):
        """The outlines of the accepted ones whose centre is in the image, hidden or not."""
        boxes = self.labelled.standard_boxes()[(self.labelled.boxes.frame == index) & self.labelled.accepted]
        pose = self.labelled.log.frames[index].ego_from(image)
        pixels, depth_m = project(image.intrinsics, transform(np.linalg.inv(pose), boxes.centre_m))
        size = [image.width, image.height]
        is_in_view = (depth_m > 0) & (depth_m < RANGE_M) & (pixels >= 0).all(1) & (pixels < size).all(1)
        boxes = boxes[is_in_view & np.isin(boxes.category, np.array(CLASSES)[FAMILY == VEHICLE])]
        return outlines(sevens(boxes), image.intrinsics, pose).clip(0, size * 2)


def spread(views, count):
    return [views[i] for i in np.unique(np.linspace(0, len(views) - 1, count).round().astype(int))]


def homography(bench, count):
    """At the size of the fit. The vehicle's own body is left out, since a changed rig has none."""
    scores = {name: [] for name in ("original", "pitch+5", "pitch-10")}
    for index, real in spread(bench.views, count):
        pixels = bench.labelled.log.sensors.pixels(real)
        photographer = bench.form.photographer(bench.labelled.log.frames[index])
        width = view_of(real, photographer.painter.route, bench.version.fit["megapixels"]).width
        body = photographer.painter.piece.cameras[real.sensor].ego
        scenery = np.full(pixels.shape[:2], 255, np.uint8)
        scenery = scenery if body is None else scenery - cv2.resize(body[..., 3], scenery.shape[::-1])
        for name in scores:
            image = bench.changed(index, real, RIGS[name], width)
            turn = image.ego_from_sensor[:3, :3].T @ real.ego_from_sensor[:3, :3]
            exact = np.linalg.inv(CENTRES) @ real.intrinsics @ turn @ np.linalg.inv(real.intrinsics) @ CENTRES
            warped, covered = (
                np.array(
                    PIL.Image.fromarray(
                        cv2.warpPerspective(each, exact, scenery.shape[::-1], flags=cv2.INTER_CUBIC)
                    ).resize((image.width, image.height), PIL.Image.Resampling.BICUBIC)
                )
                for each in (pixels, scenery)
            )
            shot = bench.shoot(index, image)
            errors, counted = np.square(shot.pixels / 255 - warped / 255).mean(2), (covered > 250) & ~shot.unseen
            scores[name].append((psnr(errors[counted].mean()), counted.mean(), psnr(errors.mean())))
    for name, values in scores.items():
        decibels, share, whole = np.mean(values, axis=0)
        every = f"; {whole:.2f} dB on every pixel" if name == "original" else ""
        print(f"{name}: {decibels:.2f} dB on {share:.0%} of the pixels of {len(values)} views{every}", flush=True)


def detection(bench, count, pictures):
    detector = Detector(str(model_folder(load_settings().detector.model)), torch.device("cpu"))
    views, base = spread([view for view in bench.views if len(bench.vehicles(*view))], count), None
    for name, change in RIGS.items():
        found, labelled, unseen, seconds = 0, 0, [], 0.0
        for number, (index, real) in enumerate(views):
            image, started = bench.changed(index, real, change, DETECTED_WIDTH), time.process_time()
            shot, wanted = bench.shoot(index, image), bench.vehicles(index, image)
            jpeg, seconds = encode_image(shot.pixels, "view.jpg"), seconds + time.process_time() - started
            (seen,) = detector([picture := np.array(PIL.Image.open(io.BytesIO(jpeg)))])
            seen = seen[(seen.score >= MIN_SCORE) & (FAMILY[seen.category] == VEHICLE)]
            is_match = overlaps_2d(wanted, seen.xyxy_px)[0] >= MIN_IOU
            found += int(is_match[linear_sum_assignment(is_match, maximize=True)].sum())
            labelled += len(wanted)
            unseen.append(shot.unseen.mean())
            if pictures:
                picture[shot.unseen] = picture[shot.unseen] // 2 + np.uint8([127, 0, 0])
                for boxes, colour in ((wanted, (0, 255, 0)), (seen.xyxy_px, (255, 200, 0))):
                    for left, top, right, bottom in boxes.round().astype(int).tolist():
                        cv2.rectangle(picture, (left, top), (right, bottom), colour)
                pictures.mkdir(parents=True, exist_ok=True)
                PIL.Image.fromarray(picture).save(pictures / f"{number:02}-{name}.jpg")
        base = base or (found, found / labelled)
        print(
            f"{name}: {found} of {labelled} vehicles in {len(views)} views: {found / base[0]:.0%} as many, "
            f"{found / labelled / base[1]:.0%} of the rate; {np.mean(unseen):.1%} unseen; "
            f"{seconds / len(views):.2f} CPU-s a view",
            flush=True,
        )


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("out")
    parser.add_argument("--views", type=int, default=40)
    parser.add_argument("--pictures", type=Path, help="labels are green, detections orange and unseen pixels red")
    parser.add_argument("--no-detector", action="store_true")
    args = parser.parse_args()
    homography(shared := Bench(args.out), args.views)
    if not args.no_detector:
        detection(shared, args.views, args.pictures)
