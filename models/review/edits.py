"""What a reviewer can do. Each function takes whole tracks, in the order of time, and says what replaces them."""

import uuid
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from numpy import ndarray

from ..geometry import angle_of, transform, turn, turn_yaw, wrap
from ..scene import Boxes
from .labels import Labels, Timeline, between

MOVING_MPS = 0.5
STANDING_M = 1.0  # an object that gets no farther between two sightings has not moved
MAX_GAP_S = 3.0  # a moving object's way is not guessed across more


@dataclass(frozen=True)
class Edit:
    action: str
    before: Labels
    after: Labels  # all of these become accepted


def new_uuid() -> str:
    return str(uuid.uuid4())


def accept(track: Labels) -> Edit:
    return Edit("accept", track, track)


def reject(track: Labels) -> Edit:
    return Edit("reject", track, track[:0])


def flip(track: Labels) -> Edit:
    return Edit("flip", track, replace(track, yaw_rad=wrap(track.yaw_rad + np.pi)))


def _as_class(track: Labels, category: str, others: Labels) -> Labels:
    """Attributes belong to classes. A box takes the one that is most common in its class, moving or not as it is."""
    others = others[others.category == category]
    is_moving, others_move = (np.linalg.norm(each.velocity_mps, axis=1) > MOVING_MPS for each in (track, others))
    usual = [Counter(others.attribute[others_move == state].tolist()).most_common(1) for state in (False, True)]
    names = np.array([found[0][0] if found else "" for found in usual])
    is_kept = (track.attribute != "") & ((track.category == category) | np.isin(track.attribute, others.attribute))
    attribute = np.where(is_kept, track.attribute, names[is_moving.astype(int)])
    return replace(track, attribute=attribute).filled(category=category)


def reclassify(track: Labels, category: str, others: Labels) -> Edit:
    return Edit("reclassify", track, _as_class(track, category, others))


def adjust(
    track: Labels,
    offset_m: Float[ndarray, " 3"],
    turn_rad: float = 0.0,
    size_m: Float[ndarray, " 3"] | None = None,
    frame: int | None = None,
) -> Edit:
    """Moves each box, or that of one frame, forward, left and up in its own axes. A new size is the whole track's."""
    is_moved = np.full(len(track), np.any(offset_m) or turn_rad != 0) & (frame is None or track.frame == frame)
    after = replace(
        track,
        centre_m=track.centre_m + is_moved[:, None] * turn(np.asarray(offset_m, float), track.yaw_rad),
        yaw_rad=wrap(track.yaw_rad + is_moved * turn_rad),
        num_points=np.where(is_moved, -1, track.num_points),
    )
    if size_m is None:
        return Edit("move", track, after)
    return Edit("move and resize" if is_moved.any() else "resize", track, after.filled(size_m=size_m, num_points=-1))


def trim(track: Labels, first: int, last: int) -> Edit:
    if not (is_kept := (track.frame >= first) & (track.frame <= last)).any():
        raise ValueError("the track has no box in the frames that would be left")
    return Edit("trim", track, track[is_kept])


def split(track: Labels, frame: int) -> Edit:
    """The second track begins at this frame."""
    if not track.frame[0] < frame <= track.frame[-1]:
        raise ValueError("a track is split after its first frame, and no later than at its last")
    return Edit("split", track, replace(track, uuid=np.where(track.frame < frame, track.uuid, new_uuid())))


def _bridged(track: Labels, starts: ndarray, timeline: Timeline) -> Labels:
    """With a box in each frame between these rows and their next ones."""
    pairs = [(row, frame) for row in starts for frame in range(track.frame[row] + 1, track.frame[row + 1])]
    rows, frames = np.array(pairs, np.int64).reshape(-1, 2).T
    return Labels.concatenate([track, between(track[rows], track[rows + 1], timeline, frames, timeline)]).in_order()


def merge(track: Labels, other: Labels, timeline: Timeline, others: Labels) -> Edit:
    """The first gives its id, class, size and direction, and its box where both have one. Short gaps are filled."""
    if track.uuid[0] == other.uuid[0]:
        raise ValueError("a track cannot be merged with itself")
    ours, theirs = divmod(int(np.abs(track.frame[:, None] - other.frame).argmin()), len(other))
    is_opposite = np.cos(timeline.headings_rad(track)[ours] - timeline.headings_rad(other)[theirs]) < 0
    rest = (flip(other).after if is_opposite else other)[~np.isin(other.frame, track.frame)]
    rest = rest.filled(uuid=track.uuid[0], size_m=track.size_m[ours], num_points=-1)
    whole = Labels.concatenate([track, _as_class(rest, track.category[0], others)]).in_order()
    is_short = np.diff(timeline.times_ns[whole.frame]) <= MAX_GAP_S * 1e9
    stands = np.linalg.norm(np.diff(timeline.places_m(whole)[:, :2], axis=0), axis=1) < STANDING_M
    return Edit(
        "merge", Labels.concatenate([track, other]), _bridged(whole, np.flatnonzero(is_short | stands), timeline)
    )


def drawn(
    marks_m: Mapping[int, Float[ndarray, " 3"]], category: str, size_m: ndarray, timeline: Timeline, range_m: float
) -> Labels:
    """A track through centres that are given in the ego frames of some frames, heading the way that it goes.

    With one mark it stands still, along the vehicle's heading there, in all frames that have it within range.
    """
    frame, n = np.array(sorted(marks_m)), len(marks_m)
    boxes = Boxes.of(
        frame, np.full(n, category), np.array([marks_m[f] for f in frame]), np.tile(size_m, n), np.zeros(n)
    )
    places_m, heading_rad = timeline.places_m(boxes), timeline.headings_rad(boxes)[0]
    ego_from_world, velocity_mps = np.linalg.inv(timeline.world_from_ego), np.zeros((n, 3))
    if n == 1:
        centre_m = transform(ego_from_world, places_m)
        frame = np.union1d(np.flatnonzero(np.linalg.norm(centre_m[:, :2], axis=1) <= range_m), frame)
        boxes = replace(boxes[np.zeros(len(frame), int)], frame=frame, centre_m=centre_m[frame])
        headings_rad, velocity_mps = np.full(len(frame), heading_rad), np.zeros((len(frame), 3))
    else:
        velocity_mps = np.gradient(places_m, (timeline.times_ns[frame] - timeline.times_ns[0]) * 1e-9, axis=0)
        moves = np.linalg.norm(np.ptp(places_m[:, :2], axis=0)) >= STANDING_M
        headings_rad = angle_of(velocity_mps) if moves else np.full(n, heading_rad)
    poses = ego_from_world[frame]
    velocity_mps = np.einsum("nij,nj->ni", poses[:, :2, :3], velocity_mps)
    boxes = replace(boxes, yaw_rad=turn_yaw(poses, headings_rad), velocity_mps=velocity_mps)
    track = Labels.certain(boxes, np.full(len(boxes), new_uuid()))
    return _bridged(track, np.arange(n - 1), timeline)


def add(track: Labels, others: Labels) -> Edit:
    return Edit("add", track[:0], _as_class(track, track.category[0], others))


def sign_off(labels: Labels) -> Edit:
    """Of all tracks that nobody has reviewed, the accepted boxes are right and the others are not."""
    open_tracks = labels[np.isin(labels.uuid, labels.uuid[~labels.corrected])]
    if not len(open_tracks):
        raise ValueError("every track has been reviewed")
    return Edit("sign off", open_tracks, open_tracks[open_tracks.accepted])
