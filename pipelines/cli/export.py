"""`export` and `rerig`: data sets made from published labels."""

from argparse import ArgumentParser, Namespace

from ...storage.errors import BadInput
from .arguments import add_compute, add_config, add_logs, add_moved_source, add_out, address, number, settings_of

RIG_PRESETS = "pitch+5, pitch-10, up+1, down-0.7 or forward+1 (VR-Drive's test rigs), lane-left or lane-right"


def _add_shared(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--to", required=True, type=address, metavar="DIR", help="a folder or s3://...")
    add_logs(parser)
    parser.add_argument("--snapshot", metavar="NAME", help="its versions, in place of the current ones")
    add_moved_source(parser)
    parser.add_argument(
        "--val", action="append", default=[], metavar="ID", help="a log to validate on; may be repeated"
    )
    parser.add_argument("--copy", action="store_true", help="copy the sensor files, in place of linking to them")
    parser.add_argument("--own-names", action="store_true", help="keep your names of classes, scenes and cameras")
    parser.add_argument("--pad-cameras", action="store_true", help="black images for missing ones of nuScenes' six")


def add_export(parser: ArgumentParser) -> None:
    parser.add_argument("--format", required=True, type=str.lower, choices=("nuscenes", "nuscenes-results", "kitti"))
    _add_shared(parser)
    parser.add_argument(
        "--camera", action="append", default=[], help="for KITTI, by default the front one; may be repeated"
    )


def run_export(args: Namespace) -> int:
    if args.camera and args.format != "kitti":
        raise BadInput("export: --camera goes with --format kitti; the other formats have every camera")
    if args.pad_cameras and args.format != "nuscenes":
        raise BadInput("export: --pad-cameras goes with --format nuscenes")

    from ...storage.export.base import Options
    from ...storage.published import Published
    from ..export import FORMATS, export
    from .outcomes import report_export

    published = Published(args.out, args.source)
    versions = published.versions(args.log, args.snapshot)
    form = FORMATS[args.format](
        published, args.to, Options(args.copy, args.own_names, args.pad_cameras, tuple(args.camera))
    )
    return report_export(export(form, versions, not args.log, args.val), len(versions), form)


def add_rerig(parser: ArgumentParser) -> None:
    _add_shared(parser)
    degrees, metres = number(float, -180, 180), number(float, -30, 30)
    parser.add_argument("--pitch", type=degrees, default=0.0, metavar="DEG", help="turn each camera up")
    parser.add_argument("--yaw", type=degrees, default=0.0, metavar="DEG", help="turn each camera to the left")
    for way in ("up", "forward", "left"):
        parser.add_argument(f"--{way}", type=metres, default=0.0, metavar="M", help=f"move the cameras {way}")
    parser.add_argument("--preset", metavar="NAME", help=RIG_PRESETS)
    parser.add_argument("--rig", type=address, metavar="FILE", help="other cameras, in YAML")
    parser.add_argument("--width", type=number(int, 16, 4096), metavar="PX", help="default: each camera's own")
    parser.add_argument(
        "--max-unseen",
        type=number(float, 0, 1),
        default=0.5,
        metavar="SHARE",
        help="withhold views with more; default: 0.5",
    )
    add_config(parser)
    add_compute(parser)


def run_rerig(args: Namespace) -> int:
    from ...models.rig import RigChange
    from ...storage.export.rerig import Rerig
    from ...storage.published import Published
    from ..rerig import new_rig, rerig
    from .outcomes import report_export

    options = {name: getattr(args, name) for name in ("copy", "own_names", "pad_cameras", "width", "max_unseen")}
    rig = new_rig(args.preset, RigChange(args.pitch, args.up, args.forward, args.left, args.yaw), args.rig, **options)
    compute = settings_of(args).compute
    form = Rerig(Published(args.out, args.source), args.to, rig)
    versions = form.published.versions(args.log, args.snapshot)
    return report_export(rerig(form, versions, not args.log, args.val, compute), len(versions), form)
