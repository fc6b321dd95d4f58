"""One browser tab. Its commands run in order on one thread, and the page is drawn when none is waiting."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import viser
from scipy.spatial.transform import Rotation

from ...models.geometry import transform, turn, turn_yaw, wrap
from ...models.review import edits
from ...models.review.edits import Edit
from ...storage.errors import BadInput, redacted
from .desk import Desk, Draft
from .drawing import Drawing
from .library import Assets, Library
from .panels import KEYS, Panels, note
from .space import Space, hit

POLL_S = 4.0  # for other reviewers' corrections, and new versions
MAX_FRAME_S = 0.25  # of playing
UNPUBLISHED = "Saved, but not yet in labels/"
Command = Callable[[], object]


class Tab:
    desk: Desk  # once a log is open

    def __init__(self, client: viser.ClientHandle, library: Library, log_id: str) -> None:
        self.client, self.library = client, library
        self.panels = Panels(client.gui, list(library.log_ids), log_id, library.options.author)
        self.space = Space(client)
        self.drawing = Drawing(self.panels, self.space)
        self._commands: SimpleQueue[Command | None] = SimpleQueue()
        self._is_open = self._is_playing = self._is_new = False
        self._on_screen = self._saving = self._trouble = ""
        self._commands.put(partial(self._open, log_id))
        self._connect()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self) -> threading.Thread:
        """That ends once the commands that are waiting have run."""
        self._commands.put(None)
        return self._thread

    def _work(self) -> None:
        while True:
            try:
                command = self._commands.get(timeout=self._frame_s() if self._is_playing else POLL_S)
            except Empty:
                command = self._tick
            if command is None:
                return
            self._try(command, is_quiet=command == self._tick)
            if self._is_open and self._commands.empty():
                self._try(self._draw)

    def _try(self, command: Command, is_quiet: bool = False) -> None:
        try:
            command()
        except (BadInput, OSError, ValueError) as error:
            if is_quiet:
                self._trouble = redacted(error)
            else:
                self.client.add_notification("Not done", redacted(error), color="red", auto_close_seconds=10)
        except Exception as error:  # the tab goes on
            logging.getLogger(__name__).exception("the viewer met an error")
            self.client.add_notification("Not done", redacted(repr(error)), color="red")

    def _draw(self) -> None:
        self.drawing.draw(self._trouble or self._saving or ("Reading the scene..." if self._is_new else ""))
        self._on_screen = self.desk.chosen
        if self._is_new:  # a browser that is slow to draw splats would hold the images back until it has
            time.sleep(0.4)
        self.drawing.draw_splats()
        if self._is_new:
            self._is_new = False
            self._commands.put(lambda: None)
            threading.Thread(target=self._read_truth, args=(self.drawing.assets, False), daemon=True).start()

    def _frame_s(self) -> float:
        times_ns = self.desk.review.base.timeline.times_ns
        return min(float(np.ptp(times_ns)) * 1e-9 / len(times_ns), MAX_FRAME_S) + 0.01

    def _tick(self) -> None:
        if self._is_playing:
            self._go(self.desk.frame + 1)
        elif self._is_open:
            self._trouble = ""
            if self.desk.review.refresh():
                self.desk.reorder()
                self._load()
            if self._saving.startswith(UNPUBLISHED):
                self._publish()

    def _open(self, log_id: str) -> None:
        try:
            review = self.library.review(log_id)
            self.library.assets(review)
        except (BadInput, OSError) as error:
            self.panels.status.content = note(redacted(error))
            self.panels.log.value = self.desk.review.log_id if self._is_open else log_id
            raise
        self.desk, self._saving = Desk(review, lambda: self.panels.author.value), ""
        self._load(is_new=True)
        self.drawing.fly()
        self._is_open = True
        if not review.is_published:
            self._publish()

    def _load(self, is_new: bool = False) -> None:
        """Also once a run has published another version."""
        assets = self.library.assets(self.desk.review)
        if is_new or assets is not self.drawing.assets:
            self.desk.review.count_points, self.desk.marks, self.desk.recalled = assets.replay.counted, {}, None
            self.drawing.open(self.desk, assets)
            self._is_new = True

    def _read_truth(self, assets: Assets, is_asked_for: bool) -> None:
        def show(truth: Any) -> None:
            if assets is self.drawing.assets:
                self.drawing.truth, self.panels.human.value = truth, truth is not None

        def read() -> None:
            truth = None
            try:
                truth = assets.truth if is_asked_for or assets.is_truth_cheap() else None
            finally:
                self._commands.put(partial(show, truth))

        with suppress(BadInput, OSError):  # most sources have no annotations
            if is_asked_for:
                self._try(read)
            else:
                read()

    def _publish(self) -> None:
        def done(future: Future[str | None]) -> None:
            error = future.exception()
            self._saving = f"{UNPUBLISHED}: {redacted(error)}" if error else "Saved to labels/."
            self._commands.put(lambda: None)

        self._saving = "Saving..."
        self.library.publish(self.desk.review).add_done_callback(done)

    def _on(self, register: Callable[[Any], Any], command: Callable[[Any], object], needs_track: bool = False) -> None:
        """The command gets the control's value, or else the event. One for a track that is gone by then is dropped."""

        async def handle(event: Any) -> None:  # viser keeps the order only of these
            value, meant = getattr(getattr(event, "target", None), "value", event), self._on_screen

            def run() -> None:
                if self._is_open and (not needs_track or meant == self.desk.chosen):
                    command(value)

            self._commands.put(run)

        register(_of_users(handle))

    def _connect(self) -> None:
        p, on, scene = self.panels, self._on, self.client.scene
        verdicts = {"accept": edits.accept, "reject": edits.reject, "flip": edits.flip}
        commands: dict[str, Callable[[Any], object]] = {
            **{name: partial(self._judge, verdict) for name, verdict in verdicts.items()},
            "next track": lambda _: self._step(1),
            "previous track": lambda _: self._step(-1),
            "frame back": lambda _: self._go(self.desk.frame - 1),
            "frame forward": lambda _: self._go(self.desk.frame + 1),
            "overview": lambda _: self._choose(""),
            "undo": lambda _: self._undo(None),
        }
        for key, name in KEYS.items():
            command = self.client.gui.add_command(name.capitalize(), hotkey=key)  # type: ignore[arg-type]
            on(command.on_trigger, commands[name], name in verdicts)
        for name, button in (("accept", p.accept), ("reject", p.reject), ("flip", p.flip), ("undo", p.undo)):
            on(button.on_click, commands[name], name in verdicts)
        buttons = {"Back": "frame back", "Forward": "frame forward", "Overview": "overview"}
        on(p.transport.on_click, lambda text: commands[buttons[text]](None) if text in buttons else self._play())
        on(p.step.on_click, lambda text: self._step(1 if text == "Next" else -1))
        on(p.frame.on_update, self._go)
        on(p.queue.on_update, lambda text: self._choose(self.drawing.queue.value(text) or ""))
        on(p.category.on_update, self._reclassify, needs_track=True)
        on(p.cut.on_click, self._cut, needs_track=True)
        on(p.partner.on_update, lambda text: setattr(self.desk, "partner", self.drawing.partners.value(text) or ""))
        on(p.merge.on_click, self._merge, needs_track=True)
        for control in (p.offset, p.turn, p.size, p.one_frame):
            on(control.on_update, self._redraft, needs_track=True)
        on(self.space.handle.on_update, self._drag, needs_track=True)
        on(p.apply.on_click, self._apply, needs_track=True)
        on(p.placing.on_update, lambda _: self.desk.marks.clear())
        on(p.add.on_click, self._add)
        on(p.history.on_update, self._recall)
        on(p.undo_shown.on_click, lambda _: self._undo(self.drawing.recalled))
        on(p.sign_off.on_click, self._ask_to_sign_off)
        on(p.human.on_update, self._ask_for_truth)
        for control in (p.confidence, p.splats, p.points, p.trails, p.drag, p.new_category):
            on(control.on_update, lambda _: None)
        on(scene.on_click(), self._click)
        on(scene.on_click(modifier="shift"), self._click)
        p.log.on_update(_of_users(self.switch))

    async def switch(self, event: Any) -> None:
        self._commands.put(partial(self._open, event.target.value))

    def _ask_for_truth(self, is_wanted: bool) -> None:
        if is_wanted and self.drawing.truth is None:
            threading.Thread(target=self._read_truth, args=(self.drawing.assets, True), daemon=True).start()

    def _go(self, frame: int) -> None:
        self.desk.frame = int(frame) % len(self.desk.review.base.log.frames)

    def _play(self) -> None:
        self._is_playing = not self._is_playing

    def _choose(self, name: str) -> None:
        self.desk.choose(name)
        self._arrive()

    def _step(self, by: int) -> None:
        self.desk.step(by)
        self._arrive()

    def _arrive(self) -> None:
        self._is_playing, self.drawing.recalled = False, 0
        self.drawing.fly()

    def _recall(self, text: str) -> None:
        if number := self.drawing.history.value(text):
            self.desk.recall(number)
            self._arrive()
            self.drawing.recalled = number

    def _record(self, edit: Edit) -> None:
        chosen = self.desk.chosen
        try:
            self.desk.record(edit)
        finally:
            self._load()
            self.drawing.forget_controls()
        self._publish()
        if self.desk.chosen != chosen:
            self._arrive()

    def _judge(self, verdict: Callable[..., Edit], _: object) -> None:
        """Of the track as it is shown, with any move or size that has not been applied yet."""
        edit = verdict(self.desk.adjustment().after)
        self._record(Edit(edit.action, self.desk.track, edit.after))

    def _undo(self, number: int | None) -> None:
        if number == 0:
            raise ValueError("choose a correction first")
        number = self.desk.undo(number)
        self._load()
        self._publish()
        self._arrive()
        self.client.add_notification("Undone", self.desk.review.history()[number], auto_close_seconds=4)

    def _reclassify(self, name: str) -> None:
        review = self.desk.review
        if name != review.name_of(self.desk.track.category[0]):
            self._record(edits.reclassify(self.desk.track, review.base.version.naming.standard(name), review.labels))

    def _cut(self, how: str) -> None:
        track, frame = self.desk.track, self.desk.frame
        first, last = (frame, track.frame[-1]) if how == "Begin" else (0, frame)
        self._record(edits.split(track, frame) if how == "Split" else edits.trim(track, first, last))

    def _merge(self, _: object) -> None:
        desk, review = self.desk, self.desk.review
        if not desk.partner:
            raise ValueError("choose the track to merge with, or shift-click one of its boxes")
        self._record(edits.merge(desk.track, review.tracks[desk.partner], review.base.timeline, review.labels))

    def _redraft(self, _: object) -> None:
        p, size_m = self.panels, np.array(self.panels.size.value, float)
        is_resized = not np.allclose(size_m, np.median(self.desk.track.size_m, axis=0), atol=0.006) and size_m.min() > 0
        offset_m = np.array(p.offset.value, float)
        self.desk.draft = Draft(offset_m, np.radians(p.turn.value), size_m if is_resized else None, p.one_frame.value)

    def _drag(self, _: object) -> None:
        track, handle = self.desk.track, self.space.handle
        if len(box := track[track.frame == self.desk.frame]):
            ego_from_scene = np.linalg.inv(self.drawing.scene_from_ego[self.desk.frame])
            offset_m = turn(transform(ego_from_scene, handle.position) - box.centre_m[0], -box.yaw_rad[0])
            axes = ego_from_scene[:3, :3] @ Rotation.from_quat(handle.wxyz, scalar_first=True).as_matrix()
            self.panels.offset.value = tuple(offset_m.round(2).tolist())
            self.panels.turn.value = round(float(np.degrees(wrap(turn_yaw(axes, np.zeros(())) - box.yaw_rad[0]))), 1)
            self._redraft(None)

    def _apply(self, _: object) -> None:
        if not self.desk.draft:
            raise ValueError("change the place, the heading or the size first")
        self._record(self.desk.adjustment())

    def _add(self, _: object) -> None:
        review = self.desk.review
        track = self.desk.new_track(review.base.version.naming.standard(self.panels.new_category.value))
        self._record(edits.add(track, review.labels))
        self.desk.marks, self.panels.placing.value = {}, False

    def _click(self, event: viser.SceneClickEvent) -> None:
        desk, boxes = self.desk, self.drawing.shown()
        ego_from_scene = np.linalg.inv(self.drawing.scene_from_ego[desk.frame])
        ray = transform(ego_from_scene, np.array(event.ray_origin)), ego_from_scene[:3, :3] @ event.ray_direction
        if self.panels.placing.value:
            level_m = float(np.median(boxes.centre_m[:, 2] - boxes.size_m[:, 2] / 2)) if len(boxes) else 0.0
            desk.marks[desk.frame] = self.space.ground_under(ego_from_scene, *ray, level_m)
            return
        boxes = boxes[(boxes.frame == desk.frame) & (boxes.uuid != desk.chosen)]
        if (row := hit(boxes, *ray)) is not None:
            if event.modifier and desk.chosen:
                desk.partner = str(boxes.uuid[row])
            else:
                desk.choose(str(boxes.uuid[row]), go_there=False)

    def _ask_to_sign_off(self, _: object) -> None:
        edit, gui = edits.sign_off(self.desk.review.labels), self.client.gui
        review, dropped = self.desk.review, len(edit.before) - len(edit.after)
        with gui.add_modal("Sign off the log") as modal:
            facts = f"You vouch for {len(edit.after)} accepted boxes, and reject {dropped} doubtful ones."
            gui.add_html(note(facts, "The log can then serve as truth for training. This can be undone."))
            confirm, cancel = gui.add_button("Sign off"), gui.add_button("Cancel", color="gray")
        seen = review.labels

        def sign(_: object) -> None:
            modal.close()
            if self.desk.review.labels is not seen:
                raise ValueError("the log has changed meanwhile; look again")
            self._record(edit)

        self._on(confirm.on_click, sign)
        self._on(cancel.on_click, lambda _: modal.close())


def _of_users(handle: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """viser also reports the values that we set ourselves."""

    async def filtered(event: Any) -> None:
        if event.client:
            await handle(event)

    return filtered
