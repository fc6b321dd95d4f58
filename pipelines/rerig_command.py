"""The arguments of `splatlabel rerig`."""

from argparse import ArgumentParser, Namespace

from .arguments import add_compute, add_config, address, number
from .export_command import add_shared, report

PRESETS_HELP = "pitch+5, pitch-10, up+1, down-0.7 or forward+1 (VR-Drive's test rigs), lane-left or lane-right"


def add_arguments(parser: ArgumentParser) -> None:
    add_shared(parser)
    degrees, metres = number(float, -180, 180), number(float, -30, 30)
    parser.add_argument("--pitch", type=degrees, default=0.0, metavar="DEG", help="turn each camera up")
    parser.add_argument("--yaw", type=degrees, default=0.0, metavar="DEG", help="turn each camera to the left")
    for way in ("up", "forward", "left"):
        parser.add_argument(f"--{way}", type=metres, default=0.0, metavar="M", help=f"move the cameras {way}")
    parser.add_argument("--preset", metavar="NAME", help=PRESETS_HELP)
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


def run(args: Namespace) -> int:
    from ..models.rig import RigChange
    from ..storage.export.rerig import Rerig
    from ..storage.published import Published
    from .rerig import new_rig, rerig
    from .settings import load_settings

    options = {name: getattr(args, name) for name in ("copy", "own_names", "pad_cameras", "width", "max_unseen")}
    rig = new_rig(args.preset, RigChange(args.pitch, args.up, args.forward, args.left, args.yaw), args.rig, **options)
    compute = load_settings(
        args.config, overrides={"compute": {"ray_address": args.ray, "runner": args.runner}}
    ).compute
    form = Rerig(Published(args.out, args.source), args.to, rig)
    versions = form.published.versions(args.log, args.snapshot)
    return report(rerig(form, versions, not args.log, args.val, compute), len(versions), form)
