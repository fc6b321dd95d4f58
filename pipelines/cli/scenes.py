"""`reconstruct` and `render`."""

import uuid
from argparse import ArgumentParser, Namespace
from contextlib import closing

from ...storage.errors import BadInput
from ...storage.store import open_store
from .arguments import add_compute, add_config, add_logs, add_moved_source, add_out, address, number, settings_of


def add_reconstruct(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    add_config(parser)
    parser.add_argument(
        "--preset", choices=("default", "long"), default="default", help="long fits three times as long"
    )
    add_moved_source(parser)
    add_compute(parser)


def run_reconstruct(args: Namespace) -> int:
    from ...storage.output import Output
    from ..reconstruction import reconstruct
    from .outcomes import report_run

    settings = settings_of(args, args.preset)
    output, run_id = Output(args.out), str(uuid.uuid4())
    log_ids = [version.log_id for version in output.current(args.log)]
    with closing(reconstruct(args.out, log_ids, settings, run_id, args.source)) as events:
        return report_run(events, len(log_ids), run_id, output.store.address)


def add_render(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--log", metavar="ID", help="may be left out if OUT has one log")
    parser.add_argument("--to", type=address, required=True, metavar="DIR", help="for NAME.png, or CAMERA.mp4")
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--views", type=address, metavar="VIEWS.json", help="the pictures to draw")
    what.add_argument("--video", action="store_true", help="drive along the log's path")
    video = parser.add_argument_group("with --video")
    video.add_argument("--camera", help="default: the one that looks ahead")
    for way in ("forward", "left", "up"):
        video.add_argument(
            f"--{way}", type=number(float, -100, 100), default=0.0, metavar="M", help=f"move the camera {way}"
        )
    video.add_argument("--fps", type=number(float, 1, 120), default=12.0, help="default: %(default)g")
    video.add_argument("--width", type=number(int, 32, 3840), default=800, metavar="PX", help="default: %(default)s")


def run_render(args: Namespace) -> int:
    from ...storage.user_files.views import read_views

    views, to = read_views(args.views) if args.views else [], open_store(args.to)
    offset_m = args.forward, args.left, args.up
    if views and (any(offset_m) or args.camera):
        raise BadInput("render: --camera, --forward, --left and --up go with --video; a view has its own pose")

    from ..rendering import Renderer, render_video, render_views

    renderer = Renderer(args.out, args.log)
    if args.video:
        print(f"Video: {render_video(renderer, args.camera, offset_m, args.fps, args.width, to)}")
        return 0
    print(f"Pictures: {len(list(render_views(renderer, views, args.views, to)))}, in {to.address}")
    if not renderer.scene.document.fitted:
        print("They show the coloured LiDAR scene. `splatlabel reconstruct` fits it to the images.")
    return 0
