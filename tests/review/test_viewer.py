"""The viewer in headless Chromium, and its parts that need no browser."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect, sync_playwright
from splatlabel.models.geometry import box_corners
from splatlabel.models.review import edits
from splatlabel.pipelines.replay import Replay
from splatlabel.pipelines.review import Review
from splatlabel.pipelines.viewer import pictures
from splatlabel.pipelines.viewer.app import viewer
from splatlabel.pipelines.viewer.library import Library, Options
from splatlabel.pipelines.viewer.marks import CHOSEN, Marks
from splatlabel.pipelines.viewer.server import PrivateServer
from splatlabel.pipelines.viewer.space import hit
from splatlabel.pipelines.viewer.tab import Tab
from splatlabel.storage.output import Output
from splatlabel.storage.sources import open_source
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

HOSTILE = "<img src=x onerror=alert(1)>{alert(2)}"
FLAGS = [
    *("--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]
PATIENCE_MS = 120_000


@pytest.fixture
def page():
    """Fails its test if a script in it raises or opens a dialog, or if it asks for anything but the viewer's page."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1300, "height": 700}, reduced_motion="reduce")
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        ours = re.compile(r"blob:|data:|http://127\.0\.0\.1:\d+/[\w-]{22}/\?")
        page.on("request", lambda request: ours.match(request.url) or faults.append(request.url))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("pageerror", faults.append)
        yield page
        browser.close()
    assert not faults


def show(page, address):
    page.goto(f"{address}?fixedDpr=0.25")  # without a GPU, each pixel of the 3D view is dear
    expect(page.get_by_text("tracks are open")).to_be_visible()


def choose(page, menu, option):
    page.get_by_label(menu, exact=True).first.dispatch_event("click")
    page.get_by_role("option", name=option).first.dispatch_event("click")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).dispatch_event("click")


def test_a_track_is_corrected_in_the_page_and_stays_so_after_relabeling(own_archive, tmp_path, label, rows, page):
    out, settings = tmp_path / "out", {"classes": {"rename": {"bus": HOSTILE}, "taxonomy": "ours/1"}}
    with own_archive.editing("scene") as scenes:
        scenes[0]["name"] = HOSTILE
    first = label(own_archive, out, HOSTILE, settings=settings)[HOSTILE]
    review = Review(Output(out), HOSTILE)
    track = review.tracks[review.queue()[0].uuid]
    title = f"{HOSTILE} {track.uuid[0][:8]}"

    with viewer(str(out), Options(HOSTILE)) as address:
        show(page, address)
        press(page, "Next")
        expect(page.locator("img[src^='blob:']")).to_have_count(2)
        press(page, "Flip (F)")
        expect(page.get_by_text(f"Last change: flip, by {HOSTILE}")).to_be_visible()
        choose(page, "Class", HOSTILE)
        expect(page.get_by_text(title, exact=True)).to_be_visible()
        press(page, "Reject (X)")
        expect(page.get_by_text(title, exact=True)).to_have_count(0)
        page.keyboard.press("u")
        expect(page.get_by_text(f"3. reject {title} (undone)").first).to_be_attached()
        expect(page.get_by_text(title, exact=True)).to_be_visible()

        page.get_by_text("Move and resize").dispatch_event("click")
        page.get_by_label("Turn, °").fill("90")
        press(page, "Apply")
        expect(page.get_by_text("Last change: move")).to_be_visible()
        page.get_by_text("Add a track").dispatch_event("click")
        page.get_by_label("Place by clicking").dispatch_event("click")
        page.locator("canvas[data-engine]").click(position={"x": 230, "y": 420})  # below where notices appear
        press(page, "Add")
        expect(page.get_by_text(f"Last change: add, by {HOSTILE}")).to_be_visible()

        coco = json.loads(own_archive.detections.read_text())
        for annotation in coco["annotations"]:
            annotation["bbox"][0] += 0.4
        own_archive.detections.write_text(json.dumps(coco))
        second = label(own_archive, out, HOSTILE, settings=settings)[HOSTILE]
        assert second.status == "published" and second.version_id != first.version_id
        show(page, address)
        page.get_by_role("tab", name="History").click()
        expect(page.get_by_text(f"2. reclassify {title}, {HOSTILE}").filter(visible=True)).to_be_visible()
        assert page.locator("img[src='x']").count() == 0
        page.goto("about:blank")

    assert review.refresh() and track.uuid[0] not in review.base.labels.uuid
    kept = [row for row in rows(out, "labels") if row["track_uuid"] == track.uuid[0] and row["origin"] == "correction"]
    assert [row["category"] for row in kept] == [HOSTILE] * len(track)
    assert np.allclose(np.cos([2 * np.arctan2(row["qz"], row["qw"]) for row in kept] - track.yaw_rad + np.pi / 2), 1)
    assert len({row["track_uuid"] for row in rows(out, "labels") if row["origin"] == "correction"}) == 2


def test_only_the_printed_address_from_its_own_page_is_answered(labelled):
    with viewer(str(labelled), Options("Ada")) as address:
        origin = address.rsplit("/", 2)[0]
        with urllib.request.urlopen(address) as response:
            assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(origin)
        for url, sender in ((origin, origin), (address, "http://elsewhere.example"), (address, "null")):
            with pytest.raises(InvalidStatus, match="403"):
                connect(url.replace("http", "ws", 1), origin=sender, proxy=None)
        connect(address.replace("http", "ws", 1), origin=origin, proxy=None).close()


def test_the_viewer_imports_nothing_heavy():
    code = "import sys, splatlabel.pipelines.cli, splatlabel.pipelines.viewer.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "dagster", "numba", "matplotlib", "nuscenes"} & set(loaded)


def test_boxes_are_drawn_where_the_devkit_projects_them(review, archive):
    from nuscenes.utils.geometry_utils import view_points

    frame, labels = open_source(str(archive)).read("sim-1").frames[2], review.labels[review.labels.frame == 2]
    image, own = frame.images[0], review.base.log.frames[2]
    corners = box_corners(labels.centre_m, labels.size_m, labels.yaw_rad).reshape(-1, 3)
    in_camera = (np.linalg.inv(image.world_from_sensor) @ frame.world_from_ego @ np.c_[corners, corners[:, 0] ** 0].T)[
        :3
    ]
    expected = view_points(in_camera, image.intrinsics, True)[:2].T.reshape(-1, 8, 2)
    is_ahead = (in_camera[2].reshape(-1, 8) > 1).all(axis=1)
    pixels, is_drawn = pictures.projected_edges(own, own.images[0], Marks.of(labels, CHOSEN).edges_m)
    assert is_ahead.any() and np.allclose(pixels[is_ahead, 0], expected[is_ahead, :2], atol=1e-3)
    assert not is_drawn[(in_camera[2].reshape(-1, 8) < 0).all(axis=1)].any()


def test_a_click_finds_the_box_under_it(review):
    boxes = review.labels[review.labels.frame == 0]
    row = int(boxes.score.argmax())
    assert hit(boxes, boxes.centre_m[row] + [0, 0, 20], np.array([0, 0, -1.0])) == row
    assert hit(boxes, boxes.centre_m[row] + [0, 0, 20], np.array([0, 0, 1.0])) is None


def test_a_source_that_moved_is_found_and_one_that_is_gone_leaves_the_boxes(review, archive):
    review.origin = review.origin.model_copy(update={"address": "/nowhere"})
    track = review.tracks[review.queue()[0].uuid]
    marks = Marks.of(review.labels[review.labels.frame == 0], CHOSEN)
    moved, missing = (Replay(review, address) for address in (str(archive), None))
    (whole, no_fault), (bare, fault) = (pictures.cameras(replay, 0, marks) for replay in (moved, missing))
    assert (no_fault, "/nowhere: no such folder" in fault) == ("", True)
    assert whole.shape == bare.shape and whole.mean() > 2 * bare.mean() and bare.max() == 255
    assert pictures.closeups(missing, track, 0) is not None
    unknown = track.filled(num_points=-1)
    assert (missing.counted(unknown).num_points == -1).all()
    assert np.abs(moved.counted(unknown).num_points - track.num_points).max() <= 1


def until(condition):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_tab_changes_logs_and_follows_others_without_lidar_or_source(own_archive, own_output, monkeypatch):
    out, server, faults = own_output, PrivateServer(0), []
    (path,) = out.glob("versions/sim-1/*/frames.parquet")
    frames = pq.read_table(path)
    rows = [row | {"sensors": [s for s in row["sensors"] if s["kind"] == "camera"]} for row in frames.to_pylist()]
    pq.write_table(frames.from_pylist(rows, frames.schema), path)
    monkeypatch.setattr("splatlabel.pipelines.viewer.tab.POLL_S", 0.1)
    library = Library(Output(out), ["sim-1", "sim-2"], Options("Ada", str(own_archive)))
    client = SimpleNamespace(gui=server.gui, scene=server.scene, camera=SimpleNamespace())
    client.add_notification = lambda title, body, **_: faults.append(body)
    tab = Tab(client, library, library.open_first())
    try:
        until(lambda: faults or (tab.panels.cameras.visible and tab.drawing.truth is not None))
        assert (faults, tab.panels.points.visible, tab.panels.splats.value) == ([], False, "always")
        shutil.rmtree(own_archive.root)
        asyncio.run(tab.switch(SimpleNamespace(target=SimpleNamespace(value="sim-2"))))
        until(lambda: faults or "--source" in tab.panels.fault.content)
        other = Review(Output(out), "sim-2")
        other.record(edits.sign_off(other.labels), "Bo")
        until(lambda: faults or ">0 of" in tab.panels.status.content)
        assert not faults and "1. sign off" in tab.panels.lines.content and tab.space.stage
    finally:
        tab.close().join()
        server.stop()


def test_a_track_is_split_merged_and_dragged_and_the_log_is_played_and_signed_off(own_output):
    server, faults, handlers = PrivateServer(0), [], []
    library = Library(Output(own_output), ["sim-1"], Options("Ada"))
    client = SimpleNamespace(gui=server.gui, scene=server.scene, camera=SimpleNamespace())
    client.add_notification = lambda title, body, **_: faults.append(body)
    tab = Tab(client, library, library.open_first())

    def do(command, *arguments):
        done = threading.Event()
        tab._commands.put(lambda: command(*arguments))
        tab._commands.put(done.set)
        assert done.wait(PATIENCE_MS / 1000) and not faults

    try:
        do(lambda: None)
        desk, review = tab.desk, tab.desk.review
        whole = max(review.tracks.values(), key=lambda track: (len(track), track.score.mean()))
        name, before = str(whole.uuid[0]), set(review.tracks)
        do(tab._choose, name)
        do(tab._go, 3)
        do(tab._cut, "Split")
        (later,) = review.tracks.keys() - before
        assert (review.tracks[name].frame.tolist(), review.tracks[later].frame.tolist()) == ([0, 1, 2], [3, 4, 5])
        desk.partner = later
        do(tab._merge, None)
        assert set(review.tracks) == before and len(review.tracks[name]) == 6

        tab.panels.drag.value, box = True, review.tracks[name][[3]]
        do(lambda: None)
        until(lambda: tab.space.handle.visible)
        handle, forward = tab.space.handle, tab.drawing.scene_from_ego[3][:3, 0]
        do(lambda: setattr(handle, "position", handle.position + forward))
        do(tab._drag, None)
        do(tab._apply, None)
        assert np.allclose(review.tracks[name].centre_m[3] - box.centre_m[0], [1, 0, 0], atol=0.01)

        do(tab._play)
        until(lambda: faults or desk.frame == 1)
        do(tab._play)
        tab._on = lambda _, command: handlers.append(command)
        do(tab._ask_to_sign_off, None)
        do(handlers[0], None)
        assert [each.action for each in review.corrections] == ["split", "merge", "move", "sign off"] and not desk.open
    finally:
        tab.close().join()
        server.stop()
