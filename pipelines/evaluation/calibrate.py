"""`splatlabel calibrate`: draw frames to audit, and fit the score and its threshold to the verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from ...models.calibration import fit_calibration
from ...models.geometry import angle_of
from ...storage.digest import digest
from ...storage.errors import BadInput
from ...storage.output import Output
from ...storage.published import Published
from ...storage.records import CalibrationFile, Version
from ...storage.store import Store, split_address
from ...storage.tables import frames_at
from ...storage.user_files.audit import SHEET, Draw, DrawnBox, DrawnFrame, read_audit, write_audit
from ..review import Review
from .closeups import closeups
from .compare import compare, judge, match, published_boxes, ranges_m


@dataclass(frozen=True)
class Audit:
    denoiser: str
    frames: int
    raw_score: ndarray
    right: ndarray


def _denoiser_of(versions: Sequence[Version]) -> str:
    denoisers = sorted({version.models.denoiser for version in versions})
    if len(denoisers) > 1:
        raise BadInput(f"these logs were labelled by different denoisers ({', '.join(denoisers)}); choose with --log")
    return denoisers[0]


def _sample(counts: Sequence[int], wanted: int, seed: int) -> list[ndarray]:
    """Of logs with these numbers of frames, each one's part of a uniform draw without replacement."""
    drawn = np.sort(np.random.default_rng(seed).choice(sum(counts), min(wanted, sum(counts)), replace=False))
    return [
        drawn[(drawn >= end - n) & (drawn < end)] - (end - n) for n, end in zip(counts, np.cumsum(counts), strict=True)
    ]


def draw_frames(
    output: Output, versions: Sequence[Version], count: int, seed: int, to: Store, source: str | None
) -> Draw:
    if to.stamp(SHEET):
        raise BadInput(f"{to.url(SHEET)}: exists already, and may hold verdicts; choose another folder")

    published, versions = Published(output.store.address, source), list(map(output.uncorrected, versions))
    denoiser, frames = _denoiser_of(versions), []
    # Pictures are numbered at random, so that an audit which stops early is still a random sample.
    sample = _sample([version.counts.frames for version in versions], count, seed)
    numbers = iter(np.random.default_rng(seed).permutation(sum(map(len, sample))) + 1)
    for version, rows in zip(versions, sample, strict=True):
        if not len(rows):
            continue
        log = published.source(version).read(version.origin.log_id)
        boxes, _ = published_boxes(output, version, log)
        uuids = sorted(
            {u for name in ("labels", "review") for u in output.table(version, name)["track_uuid"].to_pylist()}
        )
        boxes = boxes[ranges_m(boxes) <= version.settings["filter"]["covered_range_m"]]
        for index in frames_at(log, output.table(version, "frames")["timestamp_ns"].to_numpy()[rows]):
            if index < 0:
                raise BadInput(f"{version.log_id}: the source no longer has every frame that was labelled")
            frame, own, name = log.frames[index], boxes[boxes.frame == index], f"frame{next(numbers):03}"
            own = own[np.argsort(angle_of(own.centre_m))]  # an order that hides the score
            drawn = {
                f"{name}-{i + 1}": DrawnBox(
                    track_uuid=uuids[own.track[i]], category=own.category[i], centre_m=own.centre_m[i], raw_score=raw
                )
                for i, raw in enumerate(version.calibration.raw(own.score))
            }
            to.write(f"{name}.png", closeups(log, frame, own, list(drawn)))
            place = version.model_dump(include={"log_id", "version_id"})
            frames.append(
                DrawnFrame(
                    picture=f"{name}.png",
                    frame_id=frame.frame_id,
                    timestamp_ns=frame.timestamp_ns,
                    boxes=drawn,
                    **place,
                )
            )
    draw = Draw(denoiser=denoiser, frames=sorted(frames, key=lambda frame: frame.picture))
    write_audit(to, draw)
    return draw


def audit_from_sheet(folder: Store) -> Audit:
    draw, frames = read_audit(folder)
    pairs = [pair for frame in frames for pair in frame]
    raw_score, right = np.array([box.raw_score for box, _ in pairs]), np.array([verdict for _, verdict in pairs], bool)
    return Audit(draw.denoiser, len(frames), raw_score, right)


def audit_from_truth(output: Output, versions: Sequence[Version], truth: str, count: int | None, seed: int) -> Audit:
    """Frames without any annotation are taken to be not annotated, so a team may annotate only a drawn few."""
    comparisons = compare(output, list(map(output.uncorrected, versions)), truth)
    annotated = [np.unique(each.truth.frame) for each in comparisons]
    counts, raw_score, right = [len(frames) for frames in annotated], [], []
    sample = _sample(counts, count or sum(counts), seed)
    for each, frames, rows in zip(comparisons, annotated, sample, strict=True):
        verdicts, _ = judge(each)
        verdicts = verdicts[np.isin(verdicts.frame, frames[rows])]
        raw_score.append(each.version.calibration.raw(verdicts.score))
        right.append(verdicts.right)
    return Audit(_denoiser_of(versions), sum(map(len, sample)), np.concatenate(raw_score), np.concatenate(right))


def audit_from_reviews(output: Output, versions: Sequence[Version]) -> Audit:
    """Only frames whose every box has been reviewed: the queue's first tracks alone are no fair sample."""
    frames, raw_score, right = 0, [np.zeros(0)], [np.zeros(0, bool)]
    reviewed = [version for version in versions if version.corrections]
    for version in reviewed:
        review = Review(output, version.log_id)
        model, labels = (each[ranges_m(each) <= review.base.range_m] for each in (review.base.labels, review.labels))
        whole = np.setdiff1d(model.frame, labels.frame[~labels.corrected])
        model, frames = model[np.isin(model.frame, whole)], frames + len(whole)
        raw_score.append(version.calibration.raw(model.score))
        right.append(match(model, review.labels[review.labels.corrected]) >= 0)
    if not frames:
        raise BadInput(f"{output.store.address}: no frame has been reviewed in full; sign off a log in the viewer")
    return Audit(_denoiser_of(reviewed), frames, np.concatenate(raw_score), np.concatenate(right))


def save_calibration(audit: Audit, precision: float, address: str) -> CalibrationFile:
    """Its name is the file's, with a digest of the audit: another fit never passes for this one."""
    store, key = split_address(address)
    if store.stamp(key):
        raise BadInput(f"{address}: exists already, and published labels may name it; choose another file")
    name = f"{key.removesuffix('.json')}-{digest(audit, precision)[:8]}"
    try:
        calibration = fit_calibration(name, audit.raw_score, audit.right, precision)
    except ValueError as error:
        raise BadInput(str(error)) from error
    file = CalibrationFile(
        calibration=calibration,
        denoiser=audit.denoiser,
        target_precision=precision,
        audited_frames=audit.frames,
        audited_boxes=len(audit.right),
        right_boxes=int(audit.right.sum()),
    )
    store.write(key, file.encode())
    return file
