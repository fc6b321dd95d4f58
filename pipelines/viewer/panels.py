"""One tab's controls. Users' text reaches HTML only through `note`, and Markdown never, since viser runs that."""

from html import escape
from typing import Any

import numpy as np

from .marks import LEGEND

NOTHING = "none"
FROM_AFAR, ALWAYS, NEVER = "in the overview", "always", "never"
KEYS = {
    "Y": "accept",
    "X": "reject",
    "F": "flip",
    "N": "next track",
    "P": "previous track",
    "J": "frame back",
    "K": "frame forward",
    "O": "overview",
    "U": "undo",
}
HELP = (
    "Click a box to choose it; a cross marks its front. Drag to orbit, right-drag to pan, and scroll to zoom.",
    "Keys: " + ", ".join(f"{key} {purpose}" for key, purpose in KEYS.items()) + ".",
    "Every change applies to the whole track, accepts it, and is saved at once.",
)


def note(*lines: str, title: str = "", colour: str = "inherit") -> str:
    parts = [f'<b style="font-size:1.25em">{escape(title)}</b>'] if title else []
    parts += [escape(line) for line in lines if line]
    style = f"padding:0.2em 0.9em 0.6em;font-size:0.8em;line-height:1.45;overflow-wrap:anywhere;color:{colour}"
    return f'<div style="{style}">{"<br>".join(parts)}</div>' if parts else ""


def _legend() -> str:
    keys = (
        f'<span style="white-space:nowrap"><b style="color:rgb{c}">■</b> {name}</span>' for name, c in LEGEND.items()
    )
    return f'<div style="padding:0 0.9em 0.5em;font-size:0.75em;word-spacing:0.2em">{" ".join(keys)}</div>'


class Panels:
    """`gui` is viser's GuiApi, whose controls mypy takes to be read-only."""

    def __init__(self, gui: Any, log_ids: list[str], log_id: str, author: str) -> None:
        self.log = gui.add_dropdown("Log", log_ids, initial_value=log_id)
        self.status = gui.add_html(note("Opening..."))
        tabs = gui.add_tab_group()
        with tabs.add_tab("Review"):
            self._review(gui)
        with tabs.add_tab("History"):
            self.author = gui.add_text("Your name", author)
            self.history = gui.add_dropdown("Show", [NOTHING], hint="Shows in grey what a correction replaced")
            self.undo_shown = gui.add_button("Undo this correction", color="gray")
            self.lines = gui.add_html("")
            gui.add_divider()
            self.sign_off = gui.add_button("Sign off the log...", color="gray")
        with tabs.add_tab("Show"):
            self.splats = gui.add_dropdown(
                "Splats", [FROM_AFAR, ALWAYS, NEVER], hint="Near a track they hide its points"
            )
            self.points, self.trails = (gui.add_checkbox(name, True) for name in ("Points", "Tracks"))
            self.human = gui.add_checkbox("Human boxes", False)
            gui.add_html(note(*HELP))
        self._pictures(gui)
        timeline = gui.add_panel()
        with timeline.add_tab("Timeline"):
            self.frame = gui.add_slider("Frame", 0, 1, 1, 0)
            self.confidence = gui.add_slider("Confidence", 0.0, 1.0, 0.01, 0.25, hint="Hides boxes with a lower score")
            self.transport = gui.add_button_group("", ["Back", "Play / pause", "Forward", "Overview"])
            gui.add_html(_legend())
        timeline.float(x=12, y=-12, width=440)

    def _review(self, gui: Any) -> None:
        self.queue = gui.add_dropdown("Queue", [NOTHING], hint="By the errors that a look is expected to mend")
        self.step = gui.add_button_group("", ["Previous", "Next"])
        self.card = gui.add_html("")
        self.accept = gui.add_button("Accept (Y)", color="green")
        self.reject = gui.add_button("Reject (X)", color="red")
        self.flip = gui.add_button("Flip (F)", color="gray")
        self.undo = gui.add_button("Undo my last change (U)", color="gray")
        self.category = gui.add_dropdown("Class", [NOTHING], hint="Choose another to reclassify the track")
        with gui.add_folder("Move and resize", expand_by_default=False):
            self.drag = gui.add_checkbox("Drag in 3D", False)
            limits = {"min": (-50, -50, -50), "max": (50, 50, 50), "step": 0.05}
            self.offset = gui.add_vector3("Move, m", (0, 0, 0), hint="Forward, left and up", **limits)
            self.turn = gui.add_number("Turn, °", 0.0, min=-180.0, max=180.0, step=1.0, hint="To the left")
            limits["min"] = (0.05, 0.05, 0.05)
            self.size = gui.add_vector3("Size, m", (1, 1, 1), hint="Length, width and height", **limits)
            self.one_frame = gui.add_checkbox("This frame only", False, hint="For moving and turning")
            self.apply = gui.add_button("Apply")
        with gui.add_folder("Split, trim and merge", expand_by_default=False):
            self.cut = gui.add_button_group("At this frame", ["Split", "Begin", "End"])
            self.partner = gui.add_dropdown("Merge with", [NOTHING], hint="The nearest tracks; or shift-click any box")
            self.merge = gui.add_button("Merge")
        with gui.add_folder("Add a track", expand_by_default=False):
            self.placing = gui.add_checkbox("Place by clicking", False)
            self.new_category = gui.add_dropdown("New class", [NOTHING])
            gui.add_html(note("Click the ground under the object. If it moves, click it in later frames too."))
            self.add = gui.add_button("Add")

    def _pictures(self, gui: Any) -> None:
        panel, blank = gui.add_panel(), np.zeros((1, 1, 3), np.uint8)
        with panel.add_tab("Cameras"):
            self.fault = gui.add_html("")
            self.closeups, self.cameras = (
                gui.add_image(blank, label=label, format="jpeg", jpeg_quality=85, visible=False)
                for label in ("The chosen track", "This frame")
            )
        panel.dock_right()
        panel.set_width(500)
        gui.main_panel.dock_left()
        gui.main_panel.set_width(330)
