"""How much recall the first tracks of the review queue gain, beside random ones. Annotations stand in for a reviewer.

python benchmarks/review_queue.py OUT [--truth TABLES] [--tracks 20] [--draws 100]

Cycles in racks are left out, for the annotations do not say whether they are right. OUT is not changed.
"""

from dataclasses import replace

import numpy as np
from shared import parser_for
from splatlabel.models.geometry import turn
from splatlabel.models.review import edits
from splatlabel.models.review.labels import Timeline
from splatlabel.models.review.overlay import Overlay, Ruling, neighbours
from splatlabel.models.review.queue import doubts
from splatlabel.pipelines.evaluation.compare import compare, is_racked, judge
from splatlabel.pipelines.stages.publish_corrections import Uncorrected
from splatlabel.storage.output import Output

RECOGNISED_WITHIN_M = 2.0


def verdict(track, truth, labels):
    """Rejects a track that is mostly on no object. Gives any other that object's class, span and median offset."""
    apart_m = np.linalg.norm(track.centre_m[:, None, :2] - truth.centre_m[:, :2], axis=2)
    apart_m[track.frame[:, None] != truth.frame] = np.inf
    nearest = truth.track[apart_m.argmin(axis=1)][apart_m.min(axis=1) < RECOGNISED_WITHIN_M]
    if not len(nearest):
        return edits.reject(track)
    own = truth[truth.track == np.bincount(nearest).argmax()]
    _, ours, theirs = np.intersect1d(track.frame, own.frame, return_indices=True)
    offsets_m = turn(own.centre_m[theirs] - track.centre_m[ours], -track.yaw_rad[ours])
    if np.median(np.linalg.norm(offsets_m[:, :2], axis=1)) > RECOGNISED_WITHIN_M:
        return edits.reject(track)
    after = edits.reclassify(track, own.category[0], labels).after
    after = edits.adjust(after, np.median(offsets_m, axis=0)).after
    return edits.Edit("move", track, edits.trim(after, own.frame.min(), own.frame.max()).after)


def measure(output, log_id, truth_address, tracks, draws):
    """Recall and precision of the accepted boxes: before, after the queue's tracks, and after each random draw."""
    version = output.uncorrected(output.current([log_id])[0])
    base, (comparison,) = Uncorrected(output, version), compare(output, [version], truth_address)
    labels = replace(
        base.labels, frame=Timeline.of(comparison.log).frames_at(base.timeline.times_ns)[base.labels.frame]
    )
    racked = [name for name, track in labels.tracks().items() if is_racked(track, comparison.racks).mean() > 0.5]
    labels, rulings = labels[~np.isin(labels.uuid, racked)], {}
    for name, track in labels.tracks().items():
        edit = verdict(track, comparison.truth, labels)
        rulings[name] = Ruling(len(rulings) + 1, edit, neighbours(edit, labels), False)

    def after(count, names=None):
        overlay = Overlay(labels)
        for step in range(min(count, len(rulings if names is None else names))):
            name = doubts(labels, overlay.result(), base.range_m)[0].uuid if names is None else names[step]
            overlay.add(rulings[name])
        boxes = overlay.result().labels
        verdicts, truth = judge(
            replace(comparison, labels=boxes[boxes.accepted], accepted=boxes.accepted[boxes.accepted])
        )
        return verdicts.right.sum() / len(truth), verdicts.right.mean()

    rng, pools = np.random.default_rng(0), {"random": labels.uuid, "random doubtful": labels.uuid[~labels.accepted]}
    figures = {"before": [after(0)], "queue": [after(tracks)]}
    for name, pool in pools.items():
        figures[name] = [after(tracks, rng.permutation(np.unique(pool))) for _ in range(draws)]
    return len(rulings), {name: np.array(values) for name, values in figures.items()}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("out")
    parser.add_argument("--truth")
    parser.add_argument("--tracks", type=int, default=20)
    parser.add_argument("--draws", type=int, default=100)
    args = parser.parse_args()
    output = Output(args.out)
    for log_id in output.log_ids():
        count, figures = measure(output, log_id, args.truth, args.tracks, args.draws)
        print(f"{log_id}: {args.tracks} of {count} tracks")
        for name, values in figures.items():
            gains = values[:, 0] - figures["before"][0, 0]
            recall, precision = values.mean(axis=0)
            print(
                f"  {name:16} recall {recall:.3f} ({gains.mean():+.4f}, best {gains.max():+.4f}), {precision:.3f} right"
            )


if __name__ == "__main__":
    main()
