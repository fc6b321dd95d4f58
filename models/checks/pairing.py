"""Each confident 2D box beside the clusters that it may show, for each error that the camera's clock may have.

Edges are left, top, right and bottom, on the image plane at unit depth. Near the image's centre they are radians.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from numpy import ndarray

from .. import taxonomy as tax
from ..geometry import overlaps_2d
from ..kernels import kernel, subroutine
from ..propose.scans import Scan
from ..propose.sight import furthest_m
from ..propose.views import View
from ..scene import Detections
from ..table import Table
from .clusters import REACH_M, SIDES, Clusters
from .trajectory import Trajectory

_LATER_S = np.r_[np.arange(1, 6) * 0.02, 0.1 + np.arange(1, 11) * 0.03, 0.4 + np.arange(1, 13) * 0.05]
AHEAD_S = np.r_[-_LATER_S[::-1], 0.0, _LATER_S]  # how far the camera's clock may be ahead of the LiDAR's
WIDEST_TURN_RAD = np.radians(12.0)
RIVALS = 6
_CONFIDENT, _MOST_PER_IMAGE = 0.7, 20
_PLAIN_M, _PLAIN_SCORE = 25.0, 0.95
# An edge's standard error: the detector's as a share of the box, the cluster's in metres, and the optics' as an angle.
_EDGE_SHARE, _EDGE_M, _EDGE_RAD = 0.03, 0.08, np.radians(0.15)
_WHEELS = 0.8  # objects meet the ground somewhat inside their outline
_SIZES, _HEIGHT_SPREAD = tax.TYPICAL_SIZE_M, tax.SIZE_SPREAD[:, 2] + 0.12


@dataclass(frozen=True)
class Pairs(Table):
    plain: Bool[ndarray, " n"]  # near, whole and certain: in any weather, the LiDAR sees most such objects
    edges: Float[ndarray, "n 4"]
    std: Float[ndarray, "n 4"]  # infinite for an edge that the image's border cuts
    slopes: Float[ndarray, "n 4 3"]  # how each edge moves as the camera turns about the ego's axes
    misses: Float[ndarray, "n clocks rivals 4"]  # the box's edges less the cluster's
    priors: Float[ndarray, "n clocks rivals"]  # how well the cluster's size suits the class; zero past the last rival


@subroutine
def _project(out: ndarray, outline: ndarray, ground: float, dx: float, dy: float, camera_from_scene: ndarray) -> float:
    """Write a moved cluster's edges, and return its depth: zero if some of it is beside or behind the camera."""
    out[:2], out[2:], depth, m = 1e9, -1e9, 0.0, camera_from_scene
    middle_x = middle_y = 0.0
    for p in range(SIDES):
        middle_x, middle_y = middle_x + outline[p, 0] / SIDES, middle_y + outline[p, 1] / SIDES
    for p in range(len(outline) + SIDES):
        if p < len(outline):
            x, y, z = outline[p, 0], outline[p, 1], outline[p, 2]
        else:
            x = middle_x + _WHEELS * (outline[p - len(outline), 0] - middle_x)
            y, z = middle_y + _WHEELS * (outline[p - len(outline), 1] - middle_y), ground
        x, y = x + dx, y + dy
        forward = m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3]
        if forward < 0.5:
            return 0.0
        u = (m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3]) / forward
        v = (m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3]) / forward
        out[0], out[1], out[2], out[3] = min(out[0], u), min(out[1], v), max(out[2], u), max(out[3], v)
        depth += forward / (len(outline) + SIDES)
    return depth


@kernel(error_model="numpy")
def _rivals(
    edges: ndarray,
    std: ndarray,
    category: ndarray,
    outline: ndarray,
    ground: ndarray,
    span: ndarray,
    velocity: ndarray,
    adrift: ndarray,
    cameras_from_scene: ndarray,
    delays_s: ndarray,
    beam_gap: float,
) -> tuple[ndarray, ndarray]:
    """Rivals are ranked by their size alone, which does not depend on how the camera is turned."""
    misses = np.zeros((len(edges), len(delays_s), RIVALS, 4), np.float32)
    priors = np.zeros((len(edges), len(delays_s), RIVALS), np.float32)
    seen, ranks = np.zeros(4), np.zeros((len(edges), RIVALS))
    for t in range(len(delays_s)):
        ranks[:] = 0.0
        for c in range(len(outline)):
            dx, dy = velocity[c, 0] * delays_s[t], velocity[c, 1] * delays_s[t]
            depth = _project(seen, outline[c], ground[c], dx, dy, cameras_from_scene[t])
            if depth == 0:
                continue
            seen[1] -= beam_gap / 2  # the top lies between the highest beam that hit and the next
            for b in range(len(edges)):
                rank, kind = 1.0, category[b]
                if span[c] > 1.4 * _SIZES[kind, 0] + 0.4:
                    continue
                for e in range(4):
                    if std[b, e] < np.inf and abs(edges[b, e] - seen[e]) > WIDEST_TURN_RAD * (1 + edges[b, e] ** 2):
                        rank = 0.0
                if rank == 0:
                    continue
                for e in range(2):
                    mismatch = edges[b, e + 2] - edges[b, e] - seen[e + 2] + seen[e]
                    rank /= (1 + mismatch**2 / (std[b, e] ** 2 + std[b, e + 2] ** 2) / 4) ** 2
                height = max(seen[3] - seen[1], 1e-6) * depth / _SIZES[kind, 2]
                prior = (1 - 0.7 * adrift[c]) / (1 + (np.log(height) / _HEIGHT_SPREAD[kind]) ** 4 / 4)
                rank, k = rank * prior, RIVALS - 1
                if rank <= max(ranks[b, k], 0.01):
                    continue
                while k > 0 and ranks[b, k - 1] < rank:
                    ranks[b, k], priors[b, t, k] = ranks[b, k - 1], priors[b, t, k - 1]
                    for e in range(4):
                        misses[b, t, k, e] = misses[b, t, k - 1, e]
                    k -= 1
                ranks[b, k], priors[b, t, k] = rank, prior
                for e in range(4):
                    misses[b, t, k, e] = edges[b, e] - seen[e]
    return misses, priors


def _clear_boxes(found: Detections) -> Detections:
    """The confident ones, largest first, without those that mostly lie behind a nearer one."""
    found = found[(found.score >= _CONFIDENT) & (found.xyxy_px[:, 2:] > found.xyxy_px[:, :2]).all(1)]
    bottom = found.xyxy_px[:, 3]
    found = found[(overlaps_2d(found.xyxy_px, found.xyxy_px)[1] * (bottom > bottom[:, None])).max(1, initial=0) < 0.5]
    return found[np.argsort(found.xyxy_px[:, 1] - found.xyxy_px[:, 3], kind="stable")[:_MOST_PER_IMAGE]]


def _slopes(edges: Float[ndarray, "n 4"]) -> Float[ndarray, "n 4 3"]:
    """How the middle of each edge moves across itself, as the scene turns about the camera's axes."""
    x, y = (edges[:, :2] + edges[:, 2:]).T / 2
    sides = [np.stack([-u * y, 1 + u * u, -y], 1) for u in edges[:, 0::2].T]
    ends = [np.stack([-1 - v * v, x * v, x], 1) for v in edges[:, 1::2].T]
    return np.stack([sides[0], ends[0], sides[1], ends[1]], 1)


def pair_view(scan: Scan, view: View, clusters: Clusters, path: Trajectory, beam_gap: float) -> Pairs:
    image, found = view.image, _clear_boxes(view.detections or Detections.empty())
    focal, centre = np.tile(image.intrinsics.diagonal()[:2], 2), np.tile(image.intrinsics[:2, 2], 2)
    edges = (found.xyxy_px - centre) / focal
    depth_m = _SIZES[found.category, 2] / (edges[:, 3] - edges[:, 1])
    is_cut = view.at_border(found.xyxy_px)
    size = np.tile(edges[:, 2:] - edges[:, :2], 2)
    variance = (_EDGE_SHARE * size) ** 2 + (_EDGE_M / depth_m[:, None]) ** 2 + _EDGE_RAD**2
    variance[:, 1] += beam_gap**2 / 12
    variance[:, 1::2] *= np.where(is_cut[:, 0::2].any(1), 4, 1)[:, None]  # the highest and lowest parts may be cut off
    std = np.where(is_cut, np.inf, np.sqrt(variance))
    rays = np.column_stack([(edges[:, :2] + edges[:, 2:]) / 2, np.ones(len(edges))]) @ view.camera_from_scene[:3, :3]
    kept = (depth_m < REACH_M * 0.9) & (is_cut.sum(1) < 2) & (furthest_m(scan.ranges, rays) > 0.8 * depth_m)
    edges, std = edges[kept], std[kept]

    # A clock that is ahead stamps an image that was taken earlier.
    moves = np.linalg.inv(path.motion(image.timestamp_ns, -AHEAD_S) @ image.ego_from_sensor)
    cameras_from_scene = moves @ image.ego_from_sensor @ view.camera_from_scene
    ahead = (clusters.outline_m[:, 0] @ view.camera_from_scene[2, :3] + view.camera_from_scene[2, 3]) > -10
    near = clusters[ahead & bool(len(edges))]
    misses, priors = _rivals(
        edges, std, found.category[kept].astype(np.int64), *near.columns().values(),
        cameras_from_scene, view.delay_s - AHEAD_S, beam_gap,
    )  # fmt: skip
    slopes = _slopes(edges) @ image.ego_from_sensor[:3, :3].T
    plain = (depth_m < _PLAIN_M) & (found.score > _PLAIN_SCORE) & ~is_cut.any(1)
    return Pairs(plain[kept], edges, std, slopes, misses, priors)
