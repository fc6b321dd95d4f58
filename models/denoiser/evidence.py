"""The denoiser's condition: what the sensors say about each slot, in that slot's own frame and in metres.

Nothing here names a camera, a beam or a frame rate, so the same numbers come from any rig.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy import ndarray
from scipy.spatial import KDTree

from .. import taxonomy as tax
from ..geometry import turn
from ..points import containment
from ..propose.matching import Matches, by_view, match_views
from ..propose.scans import Scan
from ..propose.slots import Draft, Slots, family_of, groups
from ..propose.smoothing import blur
from ..propose.traffic import lanes_near
from . import crops, sightlines

# How each feature of a row changes sign: x with the slot's front, m with a mirror image of the world, y with both.
PARITY = (
    "..........xy"  # the slot itself
    "xy......"  # the LiDAR
    ".xymm....m....."  # the camera
    "............"  # the 2D box
    "..................."  # the track's history
    ".xy.xy.m.........."  # the user's box
    "xyxy.xyxy..m"  # the street
) + sightlines.PARITY
ROW_FEATURES = len(PARITY) + 2 * crops.PROBES[0] * crops.PROBES[1]
# The features that say whether the track is still, whether the frame has LiDAR, and twice the score of the user's box.
STILL, HAS_LIDAR, GIVEN = 9, 16, 66
_CLASSES = np.eye(len(tax.CLASSES))
_RASTER_FRAMES = 24  # empty space is sampled in about this many frames of a track


@dataclass(frozen=True)
class Evidence:
    """Rows are those of the slots. Rows and tracks of many logs may stand in one."""

    track: Int[ndarray, " rows"]
    anchor: Float[ndarray, "rows 9"]  # centre, size, yaw, time, and whether the track is still
    rows: Float[ndarray, "rows features"]
    num_patches: Int[ndarray, " rows"]
    patches: Float[ndarray, "patches patch features"]  # row after row
    rasters: Float[ndarray, "tracks raster raster channels"]  # the points that the box gathers over the whole log
    image: Float[ndarray, "rows places channels"]  # frozen image features; no places without an image encoder


def _logit(score: Float[ndarray, " n"]) -> Float[ndarray, " n"]:
    return np.where(score > 0, 0.4 * np.log((score + 0.003) / (1.003 - score)), -1.0)


def _nearest(among: ndarray, keys: ndarray, count: int) -> tuple[Float[ndarray, "n k"], Int[ndarray, "n k"]]:
    apart, nearest = KDTree(among).query(keys, range(1, min(count, len(among)) + 1))
    return apart, nearest


def _camera(
    slots: Slots, matches: Matches, scans: list[Scan]
) -> tuple[Float[ndarray, "n 15"], Float[ndarray, "n 3 4"]]:
    """How each 2D box lies against its 3D box, and the projection from the 3D box's frame into that 2D box."""
    n = len(slots)
    eye, delay_s, width_px, to_pixels = np.zeros((n, 3)), np.zeros((n, 1)), np.ones((n, 1)), np.zeros((n, 3, 4))
    miss, cut = np.zeros((n, 5)), np.zeros((n, 4))
    for view, rows in by_view(slots, matches, scans):
        eye[rows], delay_s[rows], width_px[rows] = view.eye_m, view.delay_s, view.image.width
        to_pixels[rows] = view.image.intrinsics @ view.camera_from_scene[:3]
        miss[rows] = view.box_rays(matches.detected_px[rows]) - view.box_rays(matches.projected_px[rows])
        cut[rows] = view.at_border(matches.detected_px[rows])
    centre = slots.centre_after(delay_s)
    towards = turn(eye - centre, -slots.yaw_rad)[:, :2]
    reach = np.linalg.norm(towards, axis=1, keepdims=True) + 1e-3
    miss = np.sin(miss) * reach / np.sqrt(slots.size_m[:, [1, 1, 1, 2, 2]])
    miss = np.column_stack([miss[:, 0] + miss[:, 2], miss[:, 1], miss[:, 0] - miss[:, 2], miss[:, 3:]])
    extent, projected = (box[:, 2:] - box[:, :2] + 1 for box in (matches.detected_px, matches.projected_px))
    sizes = 2 * np.log(extent / projected), np.log(30 * extent[:, 1:] / width_px)
    features = np.hstack([np.ones((n, 1)), towards / reach, 3 * np.tanh(miss), sightlines.edge_features(cut), *sizes])

    scene_from_box = np.tile(np.eye(4), (n, 1, 1))
    scene_from_box[:, :3, :3] = turn(np.eye(3), slots.yaw_rad[:, None]).transpose(0, 2, 1)
    scene_from_box[:, :3, 3] = centre
    to_2d_box, middle = to_pixels @ scene_from_box, (matches.detected_px[:, :2] + matches.detected_px[:, 2:]) / 2
    to_2d_box[:, :2] = (to_2d_box[:, :2] - middle[..., None] * to_2d_box[:, 2:]) / extent[..., None] * 2
    return np.where(matches.view[:, None] >= 0, features, 0), to_2d_box * (matches.score > 0)[:, None, None]


def _history(
    slots: Slots, matches: Matches, given_score: Float[ndarray, " n"], times_s: Float[ndarray, " n"]
) -> Float[ndarray, "n 19"]:
    """How the detectors treated the track: around each frame, and over the whole log."""
    found, in_view, score = matches.score > 0, matches.view >= 0, matches.score
    classes = _CLASSES[matches.category] * score[:, None]
    each = np.column_stack([in_view, found, score**4, score * matches.iou, matches.kin, given_score, classes])
    features = np.zeros((len(slots), 19))
    for rows in groups(slots.track):
        times, total, nearby = times_s[rows], each[rows].sum(0), blur(times_s[rows], each[rows, :4], 1.2)
        looked = times[in_view[rows]]
        period_s = min(float(np.median(np.diff(looked))), 0.5) if len(looked) > 1 else 0.5
        whole = [*np.log1p(total[:3] * period_s * 2) / 2, *(2 * total[1:5] / (total[0] + 0.5)), total[5] / len(rows)]
        features[rows, :15] = *whole, *(2 * total[6:] / (total[6:].sum() + 0.3)), _logit(score[rows]).max()
        features[rows, 15:18] = 2 * nearby[:, 1:] / (nearby[:, :1] + 0.3)
        features[rows, 18] = np.log1p(np.minimum(times - times[0], times[-1] - times))
    return features


def _given(slots: Slots, given: Slots) -> Float[ndarray, "n 18"]:
    """The user's box that lies on each slot."""
    features, given = np.zeros((len(slots), 18)), given[given.category < len(tax.CLASSES)]
    if not len(given):
        return features

    def keys(boxes: Slots) -> ndarray:
        return np.column_stack([boxes.places(), (family_of(boxes.category) == tax.VEHICLE) * 100.0])

    apart, nearest = _nearest(keys(given), keys(slots), 3)
    gate = 0.7 + 0.35 * slots.size_m[:, :1]
    best = np.arange(len(slots)), (given.score[nearest] * (1 - apart / gate) * (apart < gate)).argmax(1)
    theirs = given[nearest[best]]
    offset = turn(theirs.centre_m - slots.centre_m, -slots.yaw_rad) / np.sqrt(slots.size_m[:, 1:2])
    yaw = theirs.yaw_rad - slots.yaw_rad
    angles = np.cos(yaw), np.sin(yaw), np.cos(2 * yaw), np.sin(2 * yaw)
    larger = 4 * np.log(theirs.size_m / slots.size_m)
    features[:, :-1] = np.column_stack([theirs.score * 2, 3 * offset, *angles, larger, _CLASSES[theirs.category]])
    features *= apart[best][:, None] < gate
    features[:, -1] = np.isin(slots.frame, given.frame)
    return features


def _context(slots: Slots, scans: list[Scan]) -> Float[ndarray, "n 12"]:
    """How the nearest lanes run, and how the parked vehicles nearby are turned."""
    parts = []
    for lane in lanes_near(slots, scans):
        closeness = np.exp(-np.abs(lane[:, 2:]) / 5)
        direction = turn(lane[:, :2], -slots.yaw_rad)
        parts += [direction, direction[:, :1] * closeness * 2, direction[:, :1] * np.tanh(lane[:, 2:] / 8), closeness]
    parked = np.flatnonzero(slots.still & (family_of(slots.category) == tax.VEHICLE) & (slots.score > 0.4))
    axis, keys = np.zeros((len(slots), 2)), slots.places()
    if len(parked):
        apart, nearest = _nearest(keys[parked], keys, 5)
        angle = 2 * (slots.yaw_rad[parked[nearest]] - slots.yaw_rad[:, None])
        weight = np.exp(-apart / 5) * (parked[nearest] != np.arange(len(slots))[:, None])
        axis = np.stack([(weight * np.cos(angle)).sum(1), (weight * np.sin(angle)).sum(1)], 1)
    return np.hstack([*parts, axis])


def _lidar(slots: Slots, scans: list[Scan]) -> Float[ndarray, "n 5"]:
    """Where the LiDAR stands, as seen from each slot."""
    eyes = np.array([(*scan.eye_m, scan.has_lidar) for scan in scans])[slots.frame]
    towards = turn(eyes[:, :3] - slots.centre_m, -slots.yaw_rad)
    reach = np.hypot(*towards[:, :2].T) + 1e-3
    return np.column_stack([towards[:, :2] / reach[:, None], np.log(reach / 20), towards[:, 2] / 2, eyes[:, 3]])


class _Swept(NamedTuple):
    num_patches: Int[ndarray, " rows"]
    patches: Float[ndarray, "patches patch features"]
    counts: Int[ndarray, "rows 3"]  # the points around each box and inside it, and the rays towards it
    probes: Float[ndarray, "rows x y 2"]
    rasters: Float[ndarray, "tracks raster raster channels"]


def _swept(slots: Slots, to_2d_box: Float[ndarray, "n 3 4"], scans: list[Scan]) -> _Swept:
    """The points and the empty space around each row, and around each track over the whole log."""
    n, lengths = len(slots), np.bincount(slots.track)
    boxes = np.column_stack([slots.centre_m, slots.size_m, slots.yaw_rad, slots.velocity_mps])
    patches = np.empty((n, crops.MOST_PATCHES, crops.PATCH, crops.POINT_FEATURES), np.float32)
    counts, probes = np.zeros((n, 4), int), np.zeros((n, *crops.PROBES, 2), np.float32)
    rasters = np.zeros((len(lengths), crops.RASTER, crops.RASTER, crops.RASTER_CHANNELS), np.float32)
    is_probed = slots.frame % (lengths[slots.track] // _RASTER_FRAMES + 1) == 0
    for rows in groups(slots.frame):
        present, scan = slots[rows], scans[slots.frame[rows[0]]]
        claims = containment(scan.points[:, :3], present.centre_m, present.size_m, present.yaw_rad).claims
        for row, near in zip(rows.tolist(), crops.strips(scan.points, boxes[rows]), strict=True):
            box, raster = boxes[row], rasters[slots.track[row]]
            counts[row, :3] = crops.crop(scan.points[near], claims[near], box, to_2d_box[row], patches[row], raster)
            halves = 0.7 * box[3] + 0.1, 0.5 * box[4] + 0.1
            counts[row, 3] = crops.probe(scan.ranges, scan.eye_m, box, *halves, probes[row])
            if is_probed[row]:
                radius = crops.crop_radius(box[3])
                crops.probe(scan.ranges, scan.eye_m, box, radius, radius, raster[..., 3:])
    probed = np.bincount(slots.track, is_probed)
    rasters[..., :3] = 0.4 * np.log1p(rasters[..., :3] * 30 / np.maximum(lengths, 8)[:, None, None, None])
    rasters[..., 3:] = np.sqrt(rasters[..., 3:] / np.maximum(probed, 1)[:, None, None, None])
    return _Swept(counts[:, 0], patches[np.arange(crops.MOST_PATCHES) < counts[:, :1]], counts[:, 1:], probes, rasters)


def gather_evidence(draft: Draft, slots: Slots) -> tuple[Evidence, Matches]:
    """For slots of the model's own classes, with tracks numbered from zero."""
    n, matches, times_s = len(slots), match_views(slots, draft.scans), draft.times_s[slots.frame]
    camera, to_2d_box = _camera(slots, matches, draft.scans)
    swept = _swept(slots, to_2d_box, draft.scans)
    given, found = _given(slots, draft.given), (matches.score > 0)[:, None]
    rows = np.column_stack(
        [
            np.log(slots.size_m / [2.5, 1.3, 1.8]) * [1, 1, 3],
            _CLASSES[slots.category],
            slots.still,
            np.arcsinh(turn(slots.velocity_mps, -slots.yaw_rad)),
            _lidar(slots, draft.scans),
            0.4 * np.log1p(swept.counts),
            camera,
            found,
            _logit(matches.score),
            _CLASSES[matches.category] * found,
            2 * np.column_stack([matches.iou, matches.best_iou, matches.kin, matches.hidden]),
            _history(slots, matches, given[:, 0], times_s),
            given,
            _context(slots, draft.scans),
            sightlines.sightline_features(slots, matches, draft.scans),
            swept.probes.reshape(n, -1),
        ]
    )
    anchor = np.column_stack([slots.centre_m, slots.size_m, slots.yaw_rad, times_s, slots.still]).astype(np.float32)
    rows, patches, rasters = (array.astype(np.float16) for array in (rows.clip(-8, 8), swept.patches, swept.rasters))
    image = np.zeros((n, 0, 0), np.float16)
    return Evidence(slots.track, anchor, rows, swept.num_patches, patches, rasters, image), matches
