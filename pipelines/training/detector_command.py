"""`splatlabel train detector`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from ...models.reference.config import COARSEST_STRIDE, MAX_SIDE_PX
from ..arguments import add_logs, address, number


def image_size(text: str) -> tuple[int, int]:
    sides = [int(side) if side.strip().isdecimal() else 0 for side in text.lower().split("x")]
    if len(sides) != 2 or not all(0 < side <= MAX_SIDE_PX and side % COARSEST_STRIDE == 0 for side in sides):
        raise ArgumentTypeError(f"{text} is not like 512x288: two multiples of {COARSEST_STRIDE} up to {MAX_SIDE_PX}")
    return sides[0], sides[1]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("labels", type=address, metavar="OUT", help="what `splatlabel label` wrote")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the weights; a cut-off run goes on")
    add_logs(parser)
    parser.add_argument(
        "--validate", action="append", default=[], metavar="ID", help="a log to score, and not train on"
    )
    parser.add_argument("--snapshot", metavar="NAME", help="train on these versions, and not the current ones")
    parser.add_argument("--source", type=address, help="where the source is now, if it has moved")
    parser.add_argument("--steps", type=number(int, 1), default=20_000, help="default: %(default)s")
    parser.add_argument("--batch", type=number(int, 1, 1024), default=8, help="views of frames; default: %(default)s")
    parser.add_argument("--learning-rate", type=number(float, 0, 1), default=2e-3, help="default: %(default)s")
    parser.add_argument("--image-size", type=image_size, default="512x288", metavar="WxH", help="default: %(default)s")
    purpose = "a timm ResNet: a hub id or a folder; default: %(default)s"
    parser.add_argument("--backbone", default="timm/resnet18.tv_in1k", metavar="MODEL", help=purpose)
    purpose = "the Gaussians that show each frame through a random rig; default: %(default)s"
    parser.add_argument("--viewpoints", choices=("pixels", "fitted", "off"), default="pixels", help=purpose)
    parser.add_argument("--no-memory", action="store_true", help="an ablation: each frame stands alone")
    parser.add_argument("--no-distillation", action="store_true", help="an ablation")
    parser.add_argument("--seed", type=number(int, 0, 2**32), default=0, help="default: %(default)s")
    purpose = "processes that read and draw frames; by default one for each core but one"
    parser.add_argument("--loaders", type=number(int, 0, 256), metavar="N", help=purpose)


def run(args: Namespace) -> int:
    from .detector_run import train_detector

    train_detector(args)
    return 0
