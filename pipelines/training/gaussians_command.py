"""`splatlabel train gaussians`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..arguments import add_config, add_logs, address, number


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=address, metavar="SOURCE", help="posed video, with or without LiDAR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the weights; a cut-off run goes on")
    add_logs(parser)
    add_config(parser)
    parser.add_argument("--sensors", choices=("all", "camera"), help="camera leaves the LiDAR out; default: all")
    parser.add_argument("--steps", type=number(int, 1), default=20_000, help="an image each; default: %(default)s")
    parser.add_argument("--learning-rate", type=number(float, 0, 1), default=1.5e-3, help="default: %(default)s")
    purpose = "images are brought to this size; default: %(default)s"
    parser.add_argument("--megapixels", type=number(float, 0.001, 4), default=0.09, help=purpose)
    purpose = "a hub id or folder that AutoBackbone takes; default: %(default)s"
    parser.add_argument("--backbone", type=address, default="facebook/dinov2-small", metavar="MODEL", help=purpose)


def run(args: Namespace) -> int:
    from .gaussians import train_gaussians

    train_gaussians(args)
    return 0
