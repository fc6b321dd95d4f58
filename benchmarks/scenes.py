"""Prints the figures of docs/reconstruction.md for a real drive.

    python benchmarks/scenes.py NUSCENES --work DIR [--cache DIR] [--judge score.py] [--sensors camera] [VARIANT]...

Every 8th keyframe is removed from the tables before labeling. DIR keeps each variant's output, so a second run only
scores them. With a judge, as accuracy.py takes it, the boxes are scored again with the poses that the fit gave them.
"""

import argparse
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import gsply
import numpy as np
import pyarrow as pa
import pyarrow.parquet
from scipy.special import expit
from shared import judged, parser_for, splatlabel
from splatlabel.models.geometry import transform
from splatlabel.models.reconstruct.metrics import psnr
from splatlabel.models.reconstruct.motion import is_still
from splatlabel.models.reconstruct.painter import Painter
from splatlabel.models.reconstruct.photos import take_photos
from splatlabel.models.scene import Gaussians
from splatlabel.pipelines.rendering import Renderer
from splatlabel.storage.sources import open_source

SHORT = {"passes": 8}
RESTORED = SHORT | {"novel_depth": True, "restorer": "learnt"}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("default", {}),
    "long": ("long", {}),
    "short": ("default", SHORT),
    "novel-depth": ("default", SHORT | {"novel_depth": True}),
    "restorer": ("default", RESTORED),
    "ntdnet": ("default", RESTORED | {"ntdnet": "small"}),
}
REMOVED = slice(4, None, 8)


def without_keyframes(source: Path, to: Path) -> None:
    """A source with the same sensor files, whose tables lack some keyframes and all that belongs to them."""
    (tables,) = source.glob("v1.0-*")
    shutil.copytree(tables, to / tables.name, copy_function=shutil.copyfile)
    for folder in (each for each in source.iterdir() if each.is_dir() and each != tables):
        (to / folder.name).symlink_to(folder.resolve())
    samples = sorted(json.loads((tables / "sample.json").read_text()), key=lambda row: row["timestamp"])
    gone = {row["token"] for row in samples[REMOVED]}
    for name in ("sample", "sample_data", "sample_annotation"):
        rows = {row["token"]: row for row in json.loads((tables / f"{name}.json").read_text())}
        kept = {token: row for token, row in rows.items() if row.get("sample_token", token) not in gone}
        for row in kept.values():
            for link in ("prev", "next"):
                while row[link] in rows and row[link] not in kept:
                    row[link] = rows[row[link]][link]
        (to / tables.name / f"{name}.json").write_text(json.dumps(list(kept.values())))


def compression(renderer: Renderer, source: Path) -> None:
    """The SPZ files as gsply reads them, against the PLYs."""
    painter = renderer.painter(renderer.scene.from_ns)
    piece, folder = painter.piece, Path(renderer.scene.output.store.url(renderer.scene.folder)) / "fitted/000"

    def read(name: str) -> Gaussians:
        data = gsply.read_spz(folder / f"{name}.spz")
        return Gaussians(data.means, np.exp(data.scales), data.quats, expit(data.opacities), gsply.sh2rgb(data.sh0))

    parts: dict[str, Any] = {name: read(name) for name in ("ground", "background", "sky")}
    small = Painter(
        replace(piece, **parts, objects={key: read(f"objects/{key}") for key in piece.objects}), painter.device
    )
    log = open_source(source).read(renderer.scene.version.log_id)
    photos = list(take_photos(replace(log, frames=log.frames[::3]), piece.route, 0.09, painter.device))
    before, after = (
        np.mean([psnr(float((each.paint(photo.view)[0] - photo.colour).square().mean())) for photo in photos])
        for each in (painter, small)
    )
    ply, spz = (sum(path.stat().st_size for path in folder.rglob(f"*.{suffix}")) for suffix in ("ply", "spz"))
    print(f"PLY {ply / 1e6:.1f} MB, SPZ {spz / 1e6:.1f} MB: {ply / spz:.2f} times smaller for {before - after:.2f} dB")


def refined_boxes(renderer: Renderer, out: Path, args: argparse.Namespace) -> None:
    """Moving boxes are put where the fit moved their Gaussians to."""
    piece, to = renderer.painter(renderer.scene.from_ns).piece, out.with_name(f"{out.name}-refined")
    times_ns, ego_from_scene = piece.route.times_ns, np.linalg.inv(piece.route.scene_from_ego)
    for name in ("labels", "review"):
        rows = pyarrow.parquet.read_table(out / name).to_pylist()
        for row in (row for row in rows if row["track_uuid"] in piece.tracks):
            track, frame = piece.tracks[row["track_uuid"]], np.searchsorted(times_ns, row["timestamp_ns"])
            if not is_still(track):
                place = transform(ego_from_scene[frame], track.scene_from_box[track.frame == frame][0, :3, 3])
                row["tx_m"], row["ty_m"], row["tz_m"] = place
        (to / name).mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), to / name / "log.parquet")
    for name, folder in (("as labelled", out), ("refined", to)):
        figures = judged(args.judge, args.work / "source", folder)
        print(f"Boxes {name}:", *(f"{kind} {figures[kind]}" for kind in ("car", "pedestrian")))


def variant(name: str, args: argparse.Namespace) -> None:
    out, (preset, settings) = args.work / name, VARIANTS[name]
    if not out.exists():
        shutil.copytree(args.work / "labelled", out)
    (config := args.work / f"{name}.yaml").write_text(json.dumps({"reconstruct": settings}))
    started = time.perf_counter()
    gigabytes = splatlabel("reconstruct", out, "--preset", preset, "--config", config, "--runner", "inline")
    print(f"{name}: {time.perf_counter() - started:.0f} s, {gigabytes:.1f} GB", flush=True)
    splatlabel("evaluate", out, "--scenes", "--source", args.source, "--samples", args.samples)
    compression(renderer := Renderer(out), args.work / "source")
    if args.judge:
        refined_boxes(renderer, out, args)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=f"of {', '.join(VARIANTS)}; default: all")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"))
    parser.add_argument("--cache", type=Path, help="for 2D detections")
    parser.add_argument("--judge", type=Path)
    parser.add_argument("--sensors", choices=("all", "camera"), default="all", help="use another DIR for each")
    parser.add_argument("--samples", type=int, default=48, help="as `evaluate` takes it")
    arguments = parser.parse_intermixed_args()
    if not (arguments.work / "source").exists():
        without_keyframes(arguments.source, arguments.work / "source")
    places = "--out", arguments.work / "labelled", "--cache", arguments.cache or arguments.work / "cache"
    splatlabel("label", arguments.work / "source", *places, "--sensors", arguments.sensors, "--runner", "inline")
    for wanted in arguments.variants or VARIANTS:
        variant(wanted, arguments)
