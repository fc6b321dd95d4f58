"""Edits and their carrying over, on made-up tracks beside a vehicle that turns on a slope, far from the origin."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import pose_from, transform, turn_yaw, wrap
from splatlabel.models.review import edits
from splatlabel.models.review.labels import Labels, Timeline, retimed
from splatlabel.models.review.overlay import Overlay, Ruling, neighbours
from splatlabel.models.review.queue import doubts
from splatlabel.models.scene import Boxes
from splatlabel.storage.corrections import Correction

ORIGIN_M = np.array([500_000.0, 4_000_000.0, 30.0])
SIZES_M = {"car": (4.5, 1.9, 1.6), "truck": (6.0, 2.3, 2.6), "pedestrian": (0.7, 0.7, 1.7)}


def timeline_at(times_s):
    rotation = Rotation.from_euler("zyx", np.outer(times_s, [0.05, 0.004, -0.003]))
    times_ns = 1_700_000_000 * 10**9 + np.rint(times_s * 1e9).astype(np.int64)
    return Timeline(times_ns, pose_from(rotation, ORIGIN_M + np.outer(times_s, [4, 0.5, 0.1])))


TIMELINE = timeline_at(np.arange(12) * 0.5)


def track(name, x, y, frames=range(12), category="car", score=0.9, speed=0.0, yaw=0.0, timeline=TIMELINE):
    frame, n = np.array(frames), len(frames)
    poses, times_s = (
        np.linalg.inv(timeline.world_from_ego[frame]),
        (timeline.times_ns[frame] - TIMELINE.times_ns[0]) / 1e9,
    )
    centre_m = transform(poses, ORIGIN_M + np.array([x, y, 1]) + np.outer(times_s, [speed, 0, 0]))
    boxes = Boxes.of(frame, [category] * n, centre_m, np.tile(SIZES_M[category], n), turn_yaw(poses, np.full(n, yaw)))
    labels = Labels.certain(boxes, np.full(n, name))
    return labels.filled(score=score, accepted=score >= 0.75, corrected=False, num_points=9)


def carried(old, actions, new, is_stale=True):
    """Each action is given the tracks as they are after those before it, on the old model's boxes."""
    first, second = Overlay(Labels.concatenate(old)), Overlay(Labels.concatenate(new))
    for number, action in enumerate(actions, 1):
        labels = first.result().labels
        edit = action(labels.tracks())
        first.add(ruling := Ruling(number, edit, neighbours(edit, labels), False))
        second.add(replace(ruling, is_stale=is_stale))
    result = second.result()
    assert len(set(zip(result.labels.uuid, result.labels.frame, strict=True))) == len(result.labels)
    return result.labels.tracks(), result


def spans(tracks):
    return {name: (int(each.frame[0]), int(each.frame[-1]), int(each.corrected.sum())) for name, each in tracks.items()}


def test_a_record_gives_its_boxes_back_and_holds_their_world_places():
    car = track("a", 10, 3, range(2, 9), speed=2, yaw=0.7).filled(velocity_mps=(2.0, -1.0))
    fields = {"log_id": "x", "number": 1, "author": "A", "time": "", "version_id": "v", "scene_key": "k"}
    record = Correction.decode("", Correction.of(edits.flip(car), car[:0], TIMELINE, **fields).encode())
    assert np.allclose(np.array(record.after.translation_m[0]) - ORIGIN_M, [12, 3, 1], atol=1e-6)
    back = record.after.labels(TIMELINE)
    assert np.allclose(back.centre_m, car.centre_m, atol=1e-6) and np.allclose(back.velocity_mps, car.velocity_mps)
    assert np.allclose(np.cos(back.yaw_rad - car.yaw_rad), -1, atol=1e-12)


def test_boxes_keep_their_place_beside_the_vehicle_when_poses_and_frames_change():
    dense = timeline_at(np.arange(23) * 0.25)
    mended = Timeline(
        dense.times_ns, pose_from(Rotation.from_euler("z", 0.3), np.array([7, 8, 9])) @ dense.world_from_ego
    )
    moved = retimed(track("a", 10, 3, range(2, 9), speed=2), TIMELINE, mended).in_order()
    expected = track("a", 10, 3, range(4, 17), speed=2, timeline=dense)
    assert moved.frame.tolist() == expected.frame.tolist()
    assert np.allclose(moved.centre_m, expected.centre_m, atol=1e-5)


def test_moving_a_parked_track_moves_it_alike_in_every_frame():
    car = track("a", 10, 3, yaw=np.pi / 2)
    moved = edits.adjust(car, np.array([1.0, 0.5, 0]), 0.1, np.array([5, 2, 1.5])).after
    assert np.allclose((TIMELINE.places_m(moved) - ORIGIN_M)[:, :2], [9.5, 4], atol=0.01)
    assert (moved.size_m == [5, 2, 1.5]).all() and (moved.num_points == -1).all()
    once = edits.adjust(car, np.array([1.0, 0, 0]), frame=4).after
    assert np.flatnonzero((once.centre_m != car.centre_m).any(axis=1)).tolist() == [4]


def test_a_merge_fills_the_gap_and_turns_the_second_track_round():
    a, b = track("a", 0, 3, range(4), speed=3), track("b", 0, 3, range(7, 12), "truck", speed=3, yaw=np.pi)
    merged = edits.merge(a, b, TIMELINE, a).after
    assert np.allclose(merged.centre_m, track("a", 0, 3, speed=3).centre_m, atol=1e-5)
    assert np.abs(TIMELINE.headings_rad(merged)).max() < 0.01
    assert {*merged.uuid, *merged.category} == {"a", "car"} and np.flatnonzero(~merged.observed).tolist() == [4, 5, 6]


def test_a_drawn_track_stands_at_one_mark_and_goes_through_several():
    mover, parked, size_m = track("a", 30, 3, speed=-3), track("a", 30, 3), np.array(SIZES_M["car"])
    drawn = edits.drawn({f: mover.centre_m[f] for f in (2, 6, 10)}, "car", size_m, TIMELINE, 50)
    assert np.allclose(drawn.centre_m, mover.centre_m[2:11], atol=1e-5)
    assert np.abs(wrap(TIMELINE.headings_rad(drawn) - np.pi)).max() < 0.01
    assert np.allclose(np.linalg.norm(drawn.velocity_mps, axis=1), 3, atol=0.01)
    drawn = edits.drawn({9: parked.centre_m[9]}, "car", size_m, TIMELINE, 20)
    assert np.allclose(drawn.centre_m, parked.centre_m[np.linalg.norm(parked.centre_m[:, :2], axis=1) <= 20])


def test_a_rejected_duplicate_does_not_take_the_real_object_with_it():
    old, new = [track("real", 10, 3), track("ghost", 10.8, 3.2)], [track("new", 10.2, 3)]
    tracks, result = carried(old, [lambda t: edits.reject(t["ghost"])], new)
    assert spans(tracks) == {"new": (0, 11, 0)} and result.unmatched == [1]


def test_a_rejection_covers_a_ghost_that_grew_but_not_a_long_track_through_its_place():
    old, actions = [track("ghost", 10, 3, range(4))], [lambda t: edits.reject(t["ghost"])]
    assert carried(old, actions, [track("new", 10.3, 3, range(6))])[0] == {}
    assert spans(carried(old, actions, [track("new", 10.3, 3)])[0]) == {"new": (4, 11, 0)}
    assert spans(carried(old, actions, [track("new", 10, 3, category="pedestrian")])[0]) == {"new": (0, 11, 0)}
    assert spans(carried(old, actions, [track("new", 0, 3, speed=20)])[0]) == {"new": (0, 11, 0)}


def test_a_longer_track_of_a_newer_model_takes_on_the_correction():
    actions = [lambda t: edits.flip(t["a"]), lambda t: edits.reclassify(t["a"], "truck", t["a"])]
    tracks, result = carried([track("a", 10, 3, range(3, 7))], actions, [track("new", 10.4, 3, score=0.5)])
    assert spans(tracks) == {"a": (0, 11, 4)} and not result.unmatched
    assert set(tracks["a"].category) == {"truck"} and np.allclose(
        np.cos(TIMELINE.headings_rad(tracks["a"])), -1, atol=1e-3
    )
    assert np.allclose((TIMELINE.places_m(tracks["a"]) - ORIGIN_M)[:, 0], 10, atol=0.01)
    assert tracks["a"].accepted.tolist() == tracks["a"].corrected.tolist()


def test_two_accepted_fragments_share_the_track_that_a_newer_model_made_of_them():
    old = [track("a", 10, 3, range(4)), track("b", 10, 3, range(8, 12))]
    tracks, _ = carried(old, [lambda t: edits.accept(t["a"]), lambda t: edits.accept(t["b"])], [track("new", 10, 3)])
    assert spans(tracks) == {"a": (0, 5, 4), "b": (6, 11, 4)}


@pytest.mark.parametrize("new_x", [10, 15])
def test_a_moved_track_replaces_the_model_where_it_was_or_where_it_is(new_x):
    actions = [lambda t: edits.accept(t["a"]), lambda t: edits.adjust(t["a"], np.array([5.0, 0, 0]))]
    tracks, result = carried([track("a", 10, 3)], actions, [track("new", new_x, 3)])
    assert spans(tracks) == {"a": (0, 11, 12)} and not result.unmatched


def test_a_track_that_the_model_lost_stays_and_is_named_even_if_its_id_is_used_again():
    tracks, result = carried([track("a", 10, 3)], [lambda t: edits.accept(t["a"])], [track("a", 30, -8)])
    assert sorted(spans(tracks).values()) == [(0, 11, 0), (0, 11, 12)] and tracks["a"].corrected.all()
    assert (result.unmatched, list(result.lost)) == ([1], ["a"])


def test_an_added_track_spares_an_accepted_neighbour_and_replaces_a_newer_models_find():
    walker = {"category": "pedestrian", "speed": 1}
    old, actions = [track("a", 10, 3, **walker)], [lambda t: edits.add(track("mine", 10, 3.7, **walker), t["a"])]
    assert spans(carried(old, actions, old, False)[0]) == {"a": (0, 11, 0), "mine": (0, 11, 12)}
    tracks, result = carried(old, actions, [track("x", 10, 3.1, **walker), track("y", 10, 3.6, **walker)])
    assert spans(tracks) == {"x": (0, 11, 0), "mine": (0, 11, 12)} and not result.unmatched


@pytest.mark.parametrize("seed", range(8))
def test_random_reviews_give_the_same_labels_on_a_model_with_other_ids_and_noise(seed):
    rng = np.random.default_rng(seed)
    old = [track(f"t{i}", 8 * i, 4 * (i % 3), range(rng.integers(4), rng.integers(8, 13)), speed=2) for i in range(8)]
    new = [replace(t, centre_m=t.centre_m + rng.normal(0, 0.15, (len(t), 3))).filled(uuid=f"n{t.uuid[0]}") for t in old]
    first, second = Overlay(Labels.concatenate(old)), Overlay(Labels.concatenate(new))
    for number in range(1, 9):
        labels = first.result().labels
        tracks = sorted(labels.tracks().values(), key=lambda each: each.centre_m[0, 0])
        a, b = (tracks[i] for i in rng.permutation(len(tracks))[[0, -1]])
        choices = [edits.accept(a), edits.reject(a), edits.flip(a), edits.adjust(a, rng.normal(0, 0.3, 3))]
        if len(a) > 1:
            choices += [edits.split(a, a.frame[len(a) // 2]), edits.trim(a, a.frame[1], 99)]
        edit = rng.choice([*choices, *([edits.merge(a, b, TIMELINE, labels)] if a is not b else [])])
        first.add(ruling := Ruling(number, edit, neighbours(edit, labels), False))
        second.add(replace(ruling, is_stale=True))
        # On the model that was reviewed, an edit does exactly what it says.
        after = first.result().labels
        assert len(after) == len(labels) - len(edit.before) + len(edit.after)
    ours, theirs = first.result(), second.result()
    assert ours.is_free.tolist() == theirs.is_free.tolist() and len(ours.labels) == len(theirs.labels)


def test_the_queue_counts_expected_errors_and_learns_from_verdicts():
    walker = {"category": "pedestrian", "score": 0.6}
    model = Labels.concatenate(
        [
            track("sure", 10, 0, score=0.99),
            track("doubtful", 10, 5, score=0.5),
            track("brief", 10, 10, range(2), score=0.7),
            track("far", 200, 0, score=0.7),
            track("unseen", 10, 15, score=0.7).filled(num_points=0),
            *(track(f"p{i}", 20 + 3 * i, -5, **walker) for i in range(3)),
        ]
    )
    overlay = Overlay(model)
    gains = {doubt.uuid: doubt.gain for doubt in doubts(model, overlay.result(), 50)}
    expected = {"p0": 7.2, "p1": 7.2, "p2": 7.2, "doubtful": 6, "brief": 1.4, "sure": 0.12, "far": 0, "unseen": 0}
    assert gains == pytest.approx(expected) and list(gains) == list(expected)
    overlay.add(Ruling(1, edits.reject(model.tracks()["p0"]), model[:0], False))
    assert [doubt.uuid for doubt in doubts(model, overlay.result(), 50)][:3] == ["doubtful", "p1", "p2"]
