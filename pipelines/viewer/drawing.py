"""Brings a tab's page up to what is on its desk. Each part is sent again only if what it shows has changed."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation

from ...models.geometry import pose_from, transform
from ...models.review.labels import Labels
from ...models.scene import Boxes
from ...storage.digest import digest
from ...storage.errors import BadInput, redacted
from . import marks as colours
from .desk import Desk
from .library import Assets
from .marks import Marks
from .panels import ALWAYS, FROM_AFAR, NEVER, NOTHING, Panels, note
from .pictures import Picture, cameras, closeups
from .space import Space

MAX_LISTED = 300  # in a menu
MAX_LINES = 15
WARNING = "#ff8787"


class Menu:
    """A dropdown whose entries stand for values."""

    def __init__(self, dropdown: Any) -> None:
        self.dropdown, self._values = dropdown, dict[str, Any]()

    def offer(self, texts: Mapping[Any, str], chosen: Any) -> None:
        self._values = {text: value for value, text in texts.items()}
        options = tuple(self._values) if chosen in texts else (NOTHING, *self._values)
        if self.dropdown.options != options:
            self.dropdown.options = options
        self.dropdown.value = texts.get(chosen, NOTHING)

    def value(self, text: str) -> Any:
        return self._values.get(text)


def _show(image: Any, picture: Picture | None) -> None:
    if picture is not None:
        image.image = picture
    image.visible = picture is not None


class Drawing:
    def __init__(self, panels: Panels, space: Space) -> None:
        self.panels, self.space = panels, space
        self.queue, self.partners, self.history = Menu(panels.queue), Menu(panels.partner), Menu(panels.history)
        self._shown: dict[str, Hashable] = {}
        self.truth: Boxes | None = None
        self._is_near = False
        self.recalled = 0  # the correction that is chosen in the history
        self._followed: tuple[Hashable, ndarray] | None = None

    def open(self, desk: Desk, assets: Assets) -> None:
        self.desk, self.assets, self._shown, self.truth = desk, assets, {}, None
        panels, base, self.recalled = self.panels, desk.review.base, 0
        self.scene_from_ego = np.array([assets.scenery.scene_from_ego[t] for t in base.timeline.times_ns.tolist()])
        self.space.stage = None
        panels.frame.max = max(len(base.log.frames) - 1, 1)
        panels.new_category.options = base.classes or [NOTHING]
        panels.human.visible = assets.may_have_truth
        panels.points.visible = any(frame.sweeps for frame in base.log.frames)
        if not panels.points.visible and panels.splats.value == FROM_AFAR:
            panels.splats.value = ALWAYS

    def forget_controls(self) -> None:
        """They may show a value that the user chose, and that was refused."""
        self._shown.pop("controls", None)

    def _when(self, name: str, key: Hashable, draw: Callable[[], object]) -> None:
        if self._shown.get(name) != key:
            self._shown[name] = key
            draw()

    def draw(self, saving: str) -> None:
        """What is quick comes first."""
        desk, panels, review = self.desk, self.panels, self.desk.review
        state = len(review.corrections), desk.chosen, desk.partner
        panels.frame.value = desk.frame
        self._when("controls", (*state, self.recalled), self._controls)
        self._status(saving)
        track = desk.adjustment().after if desk.chosen else None
        marks = self._marks(track)
        self._when("trails", (*state, panels.confidence.value, panels.trails.value), self._trails)
        self._when("boxes", digest(marks, desk.frame), lambda: self._boxes(marks))
        self._when("handle", (*state, desk.frame, panels.drag.value), lambda: self._handle(track))
        self._follow()
        self._when("closeups", digest(track, desk.frame), lambda: self._closeups(track))
        points_m = None
        with suppress(BadInput, OSError):  # the cameras say what is wrong with the source
            points_m = self.assets.replay.points(desk.frame) if panels.points.value else None
        self.space.show_points(points_m)

    def draw_splats(self) -> None:
        scenery, time_ns = self.assets.scenery, int(self.desk.review.base.timeline.times_ns[self.desk.frame])
        when = self.panels.splats.value
        if is_shown := when == ALWAYS or (when == FROM_AFAR and not self._is_near):
            try:
                self.space.load_splats(scenery.stage(scenery.piece_name(time_ns)))
            except (BadInput, OSError):
                self.panels.splats.value = NEVER
                raise
        self.space.show_splats(is_shown, not self._is_near, time_ns)

    def _name(self, track_uuid: str) -> str:
        review = self.desk.review
        return f"{review.name_of(review.tracks[track_uuid].category[0])} {track_uuid[:8]}"

    def _status(self, saving: str) -> None:
        desk, state = self.desk, self.desk.review.state
        line = f"{len(desk.open)} of {len(desk.order)} tracks are open. {saving}"
        lost = f"{len(state.unmatched)} corrections match no track of the model any more: see History."
        self.panels.status.content = note(line) + note(lost if state.unmatched else "", colour=WARNING)

    def _controls(self) -> None:
        desk, panels, review = self.desk, self.panels, self.desk.review

        def entry(place: int, name: str) -> str:
            worth = f"gain {desk.doubts[name].gain:.1f}" if name in desk.doubts else "done"
            category = review.name_of(review.tracks[name].category[0])
            return f"{place}. {category}, {'unmatched' if name in review.state.lost else worth}"

        places = enumerate(desk.order, 1)
        self.queue.offer({n: entry(i, n) for i, n in places if i <= MAX_LISTED or n == desk.chosen}, desk.chosen)
        partners = desk.partners() if desk.chosen else []
        self.partners.offer({name: f"{i}. {self._name(name)}" for i, name in enumerate(partners, 1)}, desk.partner)
        lines = dict(reversed(review.history().items()))
        listed = dict.fromkeys([*review.state.unmatched, *list(lines)[:MAX_LISTED]])
        self.history.offer({number: lines[number] for number in listed}, self.recalled)
        panels.lines.content = note(*[lines[n] for n in list(listed)[:MAX_LINES]] or ["No corrections yet."])
        for control in (panels.accept, panels.reject, panels.flip, panels.category, panels.apply, panels.merge):
            control.disabled = not desk.chosen
        if not desk.chosen:
            panels.card.content = note(
                "Press Next for the greatest doubt, or click a box." if desk.open else "No track is open."
            )
            panels.category.options = [NOTHING]
            return
        category = review.name_of(desk.track.category[0])
        panels.category.options = list(dict.fromkeys([*review.base.classes, category]))
        panels.category.value, panels.card.content = category, note(*self._facts(), title=self._name(desk.chosen))
        if not desk.draft:
            panels.offset.value, panels.turn.value = (0.0, 0.0, 0.0), 0.0
            panels.size.value = tuple(np.median(desk.track.size_m, axis=0).round(2).tolist())

    def _facts(self) -> list[str]:
        desk, review, track = self.desk, self.desk.review, self.desk.track
        away_m = np.linalg.norm(track.centre_m[:, :2], axis=1)
        facts = [
            f"Frames {track.frame[0]} to {track.frame[-1]}, {away_m.min():.0f} to {away_m.max():.0f} m away",
            f"{track.accepted.sum()} of {len(track)} boxes accepted, mean score {track.score.mean():.2f}",
        ]
        if doubt := desk.doubts.get(desk.chosen):
            facts.append(f"Likely errors: {doubt.missing:.1f} held back, {doubt.wrong:.1f} accepted")
        if number := review.state.made_by.get(desk.chosen):
            correction = review.corrections[number - 1]
            facts.append(f"Last change: {correction.action}, by {correction.author}")
        if desk.chosen in review.state.lost:
            facts.append("The current model has no such track. It stays in the labels unless you reject it.")
        return facts

    def shown(self) -> Labels:
        """In all frames."""
        labels = self.desk.review.labels
        return labels[(labels.score >= self.panels.confidence.value) | (labels.uuid == self.desk.chosen)]

    def _colours(self, boxes: Labels) -> ndarray:
        desk = self.desk
        kinds = {
            colours.CHOSEN: boxes.uuid == desk.chosen,
            colours.UNMATCHED: np.isin(boxes.uuid, list(desk.review.state.lost)),
            colours.CORRECTED: boxes.corrected,
            colours.ACCEPTED: boxes.accepted,
            colours.DOUBTFUL: np.ones(len(boxes), bool),
        }
        return np.asarray(np.array(list(kinds))[np.argmax(list(kinds.values()), axis=0)])

    def _marks(self, track: Labels | None) -> Marks:
        desk, review, boxes = self.desk, self.desk.review, self.shown()
        boxes = boxes[(boxes.frame == desk.frame) & (boxes.uuid != desk.chosen)]
        category = review.base.version.naming.standard(self.panels.new_category.value)
        layers: list[tuple[Boxes | None, colours.Colour, bool]] = [
            (self.truth if self.panels.human.value else None, colours.HUMAN, False),
            (desk.recalled, colours.EARLIER, True),
            (review.tracks.get(desk.partner), colours.PARTNER, True),
            (desk.new_track(category) if desk.marks else None, colours.PARTNER, True),
            (track, colours.CHOSEN, True),
        ]
        parts = [
            Marks.of(each[each.frame == desk.frame], colour, bold) for each, colour, bold in layers if each is not None
        ]
        return Marks.concatenate([*parts, Marks.of(boxes, self._colours(boxes))])

    def _boxes(self, marks: Marks) -> None:
        marks = marks[np.argsort(marks.is_bold, kind="stable")]
        self.space.show_boxes(self.scene_from_ego[self.desk.frame], marks)
        picture, fault = cameras(self.assets.replay, self.desk.frame, marks)
        advice = "--source names the source's address. The boxes can be reviewed without it."
        self.panels.fault.content = note(redacted(fault), advice, colour=WARNING) if fault else ""
        _show(self.panels.cameras, picture)

    def _closeups(self, track: Labels | None) -> None:
        _show(self.panels.closeups, None if track is None else closeups(self.assets.replay, track, self.desk.frame))

    def _trails(self) -> None:
        boxes = self.shown().in_order()[: None if self.panels.trails.value else 0]
        feet_m = transform(self.scene_from_ego[boxes.frame], boxes.centre_m - [0, 0, 0.4] * boxes.size_m)
        starts = np.flatnonzero(boxes.uuid[1:] == boxes.uuid[:-1])
        self.space.show_trails(np.stack([feet_m[starts], feet_m[starts + 1]], axis=1), self._colours(boxes[starts]))

    def _handle(self, track: Labels | None) -> None:
        pose = None
        if track is not None and self.panels.drag.value and len(box := track[track.frame == self.desk.frame]):
            ego_from_box = pose_from(Rotation.from_rotvec([0, 0, box.yaw_rad[0]]), box.centre_m[0])
            pose = self.scene_from_ego[self.desk.frame] @ ego_from_box
        self.space.show_handle(pose)

    def _subject_m(self) -> ndarray:
        """The place of what is looked at."""
        desk = self.desk
        boxes = desk.track if desk.chosen else desk.recalled
        if boxes is None or not len(boxes):
            return np.asarray(self.scene_from_ego[desk.frame, :3, 3])
        row = np.abs(boxes.frame - desk.frame).argmin()
        return transform(self.scene_from_ego[boxes.frame[row]], boxes.centre_m[row])

    def _follow(self) -> None:
        subject, place_m = (self.desk.review.log_id, self.desk.chosen, self.recalled), self._subject_m()
        if self._followed and self._followed[0] == subject and not np.allclose(place_m, self._followed[1]):
            self.space.pan(place_m - self._followed[1])
        self._followed = subject, place_m

    def fly(self) -> None:
        """To the chosen track as the vehicle saw it, or to an overview."""
        desk, place_m, ego = self.desk, self._subject_m(), self.scene_from_ego[self.desk.frame]
        self._is_near = not np.allclose(place_m, ego[:3, 3])
        if not self._is_near:
            self.space.look(place_m + 10 * ego[:3, 0], ego[:3, 0], 45)
        else:
            self.space.look(place_m, place_m - ego[:3, 3], 13 + 2 * (desk.track.size_m.max() if desk.chosen else 4))
        self._followed = None
