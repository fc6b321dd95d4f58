"""Whether each camera agrees with the LiDAR in direction and in time, and if not, what is wrong with it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy import ndarray

from ..propose.sight import beam_gap
from ..propose.slots import Draft
from ..threads import in_threads
from .clusters import find_clusters
from .misalignment import Misalignment, estimate, independence
from .pairing import Pairs, pair_view
from .result import Check
from .stamps import stamp_offsets
from .trajectory import Trajectory

NAME = "camera_lidar"
# Log odds of a fault against a sound rig. With ample evidence, the second is reached at 2.1 degrees or 160 ms.
WARN_ODDS, HOLD_ODDS = 4.0, 6.0
LEAST_SIGMAS = 2.0  # with less, the search may have found a coincidence among noisy boxes
HOLD_STAMP_S = 0.15
ENOUGH_SCORE = 15.0  # of a camera's best fit: with less, a turn of 3 degrees would often pass
# The share of plain boxes that lie on a cluster: by chance, and with a sound rig on a bad day. It is usually 0.5.
_CHANCE_SHARE, _POOR_SHARE = 0.04, 0.25
_SHARED = 0.7  # of the score of separate fits; one fit for all cannot follow each camera's own small error
_BIAS_DEG = 0.3  # between a detector's boxes and the points' outlines; more boxes do not lessen it
_LEAST_STEP_S = 0.18  # frames that are closer in time add little
_STRETCH = 60  # frames
_ALL = ""  # in place of a camera's name: all of them as one


@dataclass(frozen=True)
class Finding:
    odds: float
    sentence: str


def _stretches(draft: Draft) -> list[list[int]]:
    """Frames to judge together: a spread over the whole log, then its parts, as a fault may set in at any time."""
    frames: list[int] = []
    last_s: dict[str, float] = defaultdict(lambda: -np.inf)
    for index, scan in enumerate(draft.scans):
        cameras = [view.image.sensor for view in scan.views if view.detections is not None]
        if draft.log.frames[index].sweeps and any(scan.time_s - last_s[camera] >= _LEAST_STEP_S for camera in cameras):
            frames.append(index)
            last_s.update(dict.fromkeys(cameras, scan.time_s))
    count = -(-len(frames) // _STRETCH)
    parts = [part.tolist() for part in np.array_split(frames, count)] if count > 1 else []
    return [frames[:: max(count, 1)], *parts]


def measure(draft: Draft, frames: Sequence[int], path: Trajectory) -> dict[str, Misalignment]:
    """For each camera that has a usable box, and for all of them as one if there are several."""

    def pair_frame(frame: int) -> list[tuple[str, Pairs]]:
        scan = draft.scans[frame]
        clusters, gap = find_clusters(scan, draft.slots[draft.slots.frame == frame]), beam_gap(scan.ranges)
        return [(view.image.sensor, pair_view(scan, view, clusters, path, gap)) for view in scan.views]

    views = defaultdict(list)
    for camera, pairs in chain.from_iterable(in_threads(pair_frame, frames)):
        if len(pairs):
            views[camera].append(pairs)
    paired = {camera: Pairs.concatenate(views[camera]) for camera in sorted(views)}
    weights = {camera: independence(pairs) for camera, pairs in paired.items()}
    if len(paired) > 1:
        paired[_ALL], weights[_ALL] = Pairs.concatenate(list(paired.values())), np.concatenate(list(weights.values()))
    return {camera: estimate(pairs, weights[camera]) for camera, pairs in paired.items()}


def _turn_deg(found: Misalignment) -> tuple[float, float]:
    """The size of the turn, and its standard error."""
    turn = found.turned.turn_rad
    axis = turn / (np.linalg.norm(turn) + 1e-12)
    std_deg = np.degrees(np.sqrt(axis @ found.turned.covariance @ axis))
    return float(np.degrees(np.linalg.norm(turn))), float(np.hypot(std_deg, _BIAS_DEG))


def _clock(ahead_s: float, std_s: float | None = None) -> str:
    spread = "" if std_s is None else f" ± {std_s * 1e3:.0f}"
    return f"{abs(ahead_s) * 1e3:.0f}{spread} ms {'ahead of' if ahead_s > 0 else 'behind'}"


def _unmatched(camera: str, found: Misalignment) -> Finding:
    """An error past the range of the search leaves the boxes on nothing, under every account."""
    share = max(fit.matched for fit in (found.sound, found.turned, found.mistimed))
    each = share * np.log(_CHANCE_SHARE / _POOR_SHARE) + (1 - share) * np.log((1 - _CHANCE_SHARE) / (1 - _POOR_SHARE))
    seen = f"only {share:.0%} of the near objects in {camera or 'the cameras'} lie on LiDAR points"
    return Finding(found.plain_boxes * each, f"{seen}: a calibration or clock is far off")


def _finding(camera: str, found: Misalignment, ego_from_camera: ndarray) -> Finding:
    fault, unmatched = found.fault, _unmatched(camera, found)
    odds = found.odds if found.sigmas >= LEAST_SIGMAS else min(found.odds, WARN_ODDS)
    if unmatched.odds > min(max(odds, WARN_ODDS), HOLD_ODDS):
        return unmatched
    if fault is found.mistimed:
        clock = _clock(fault.ahead_s, found.ahead_std_s)
        return Finding(odds, f"the clock of {camera or 'all cameras'} is {clock} the LiDAR's")
    angle, std = _turn_deg(found)
    about = np.abs(found.turned.turn_rad @ ego_from_camera[:3, :3]).argmax()
    who, axes = f"{camera} is turned against the LiDAR", ("pitch", "yaw", "roll")
    if not camera:
        who, axes = "the LiDAR is turned against all cameras", ("roll", "pitch", "yaw")
    return Finding(odds, f"{who} by {angle:.1f}° ± {std:.1f}°, mostly in {axes[about]}")


def _findings(measured: Mapping[str, Misalignment], mounts: Mapping[str, ndarray]) -> list[Finding]:
    """One fault of the LiDAR is named in place of the cameras' own, if each camera with evidence shows that fault."""
    found = {camera: _finding(camera, each, mounts.get(camera, np.eye(4))) for camera, each in measured.items()}
    shared = found.pop(_ALL, None)
    own = [each for each in found.values() if each.odds > WARN_ODDS]
    if not shared or shared.odds <= WARN_ODDS:
        return own
    witnesses = [camera for camera in found if measured[camera].fault.score >= ENOUGH_SCORE]
    accounted = measured[_ALL].fault.score >= _SHARED * sum(measured[camera].fault.score for camera in witnesses)
    if not accounted or any(found[camera].odds < WARN_ODDS / 2 for camera in witnesses):
        return own
    if len(witnesses) == 1 and found[witnesses[0]].odds > HOLD_ODDS:  # one camera alone cannot blame the LiDAR
        return own
    return [Finding(max(each.odds for each in (shared, *own)), shared.sentence)]


def _stamp_findings(offsets: Mapping[str, float], cameras: int) -> Iterator[Finding]:
    wrong = {camera: offset for camera, offset in offsets.items() if abs(offset) > HOLD_STAMP_S}
    if len(wrong) == cameras > 1 and np.ptp(list(wrong.values())) < HOLD_STAMP_S:
        wrong = {"all cameras": float(np.median(list(wrong.values())))}
    for camera, offset in wrong.items():
        yield Finding(np.inf, f"the timestamps of {camera} are {_clock(offset)} the LiDAR's at the same poses")


def _figures(measured: Mapping[str, Misalignment]) -> dict[str, float]:
    figures: dict[str, float] = {}
    for camera, found in measured.items():
        if camera:
            fit = found.fault
            own = {"boxes": found.boxes, "fault_log_odds": found.odds}
            if fit.score >= ENOUGH_SCORE and (found.odds <= WARN_ODDS or found.sigmas >= LEAST_SIGMAS):
                own |= {"rotation_deg": np.degrees(np.linalg.norm(fit.turn_rad)), "clock_ms": fit.ahead_s * 1e3}
            figures |= {f"{camera}/{name}": round(float(value), 2) for name, value in own.items()}
    return figures


def check_agreement(draft: Draft) -> Check:
    """Reads the draft's scans, and of its tracks only the velocities."""
    if not any(frame.sweeps for frame in draft.log.frames):
        return Check(NAME, True, False, "not enough evidence: it cannot be judged without LiDAR", conclusive=False)
    mounts = {image.sensor: image.ego_from_sensor for frame in draft.log.frames for image in frame.images}
    path, (whole, *parts) = Trajectory.of(draft.log.frames), _stretches(draft)
    measured = measure(draft, whole, path)
    findings = list(_stamp_findings(stamp_offsets(draft.log), len(mounts))) or _findings(measured, mounts)
    for part in parts:
        if any(each.odds > HOLD_ODDS for each in findings):
            break
        span = f"from {draft.scans[part[0]].time_s:.0f} s to {draft.scans[part[-1]].time_s:.0f} s"
        local = _findings(measure(draft, part, path), mounts)
        findings += [Finding(each.odds, f"{span}, {each.sentence}") for each in local if each.odds > HOLD_ODDS]
    figures = _figures(measured)
    if findings:
        findings.sort(key=lambda each: -each.odds)
        message = "; ".join(each.sentence for each in findings)
        return Check(NAME, False, bool(findings[0].odds > HOLD_ODDS), message, figures)
    judged = [camera for camera in sorted(mounts) if f"{camera}/rotation_deg" in figures]
    if not judged:
        message = "not enough evidence: too few clear 2D boxes lie on LiDAR objects"
        return Check(NAME, True, False, message, figures, conclusive=False)
    angle, clock = (max(abs(figures[f"{each}/{name}"]) for each in judged) for name in ("rotation_deg", "clock_ms"))
    message = f"{len(judged)} of {len(mounts)} cameras agree with the LiDAR, to {angle:.1f}° and {clock:.0f} ms"
    if unjudged := sorted(set(mounts) - set(judged)):
        message += f"; not enough evidence for {', '.join(unjudged)}"
    return Check(NAME, True, False, message, figures)
