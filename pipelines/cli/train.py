"""`train`, with a subcommand for each model."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from ...models.reference.config import COARSEST_STRIDE, MAX_SIDE_PX
from .arguments import add_config, add_evidence, add_logs, add_moved_source, add_sensors, address, local_path, number


def add_train(parser: ArgumentParser) -> None:
    models = parser.add_subparsers(required=True, metavar="MODEL")
    for name, add, purpose in (
        ("gaussians", _add_gaussians, "the network that predicts Gaussians from images"),
        ("detector", _add_detector, "a reference 3D detector, on published labels"),
        ("lifter", _add_lifter, "the small network that places 2D boxes in 3D, on simulation"),
        ("denoiser", _add_denoiser, "on simulation or on your annotated logs; goes on if it was cut off"),
        ("average", _add_average, "blend a fine-tuned denoiser with the one that it started from"),
    ):
        model = models.add_parser(name, help=purpose, description=purpose)
        model.set_defaults(model=name)
        add(model)


def run_train(args: Namespace) -> int:
    if args.model == "gaussians":
        from ..training.gaussians.run import train_gaussians

        train_gaussians(args)
    elif args.model == "detector":
        from ..training.detector.run import train_detector

        train_detector(args)
    elif args.model == "average":
        from ..training.denoiser.average import average_denoisers

        average_denoisers(args.tuned, args.earlier, args.share, args.to)
    elif args.model == "lifter":
        from ..training.lifter import train_lifter

        train_lifter(args.out, args.drives, args.steps)
    else:
        from ..training.denoiser.run import train_denoiser

        train_denoiser(args)
    return 0


def _add_gaussians(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=address, metavar="SOURCE", help="posed video, with or without LiDAR")
    parser.add_argument(
        "--out", type=local_path, required=True, metavar="DIR", help="for the weights; a cut-off run goes on"
    )
    add_logs(parser)
    add_config(parser)
    add_sensors(parser)
    parser.add_argument("--steps", type=number(int, 1), default=20_000, help="an image each; default: %(default)s")
    parser.add_argument("--learning-rate", type=number(float, 0, 1), default=1.5e-3, help="default: %(default)s")
    purpose = "images are brought to this size; default: %(default)s"
    parser.add_argument("--megapixels", type=number(float, 0.001, 4), default=0.09, help=purpose)
    purpose = "a hub id or folder that AutoBackbone takes; default: %(default)s"
    parser.add_argument("--backbone", type=address, default="facebook/dinov2-small", metavar="MODEL", help=purpose)


def image_size(text: str) -> tuple[int, int]:
    sides = [int(side) if side.strip().isdecimal() else 0 for side in text.lower().split("x")]
    if len(sides) != 2 or not all(0 < side <= MAX_SIDE_PX and side % COARSEST_STRIDE == 0 for side in sides):
        raise ArgumentTypeError(f"{text} is not like 512x288: two multiples of {COARSEST_STRIDE} up to {MAX_SIDE_PX}")
    return sides[0], sides[1]


def _add_detector(parser: ArgumentParser) -> None:
    parser.add_argument("labels", type=address, metavar="OUT", help="what `splatlabel label` wrote")
    parser.add_argument(
        "--out", type=local_path, required=True, metavar="DIR", help="for the weights; a cut-off run goes on"
    )
    add_logs(parser)
    parser.add_argument(
        "--validate", action="append", default=[], metavar="ID", help="a log to score, and not train on"
    )
    parser.add_argument("--snapshot", metavar="NAME", help="train on these versions, and not the current ones")
    add_moved_source(parser)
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


def _add_average(parser: ArgumentParser) -> None:
    parser.add_argument("tuned", type=local_path, metavar="TUNED", help="weights from `train denoiser --start EARLIER`")
    parser.add_argument("earlier", type=local_path, metavar="EARLIER", help="the weights that it started from")
    parser.add_argument("--share", type=number(float, 0, 1), default=0.3, help="of EARLIER; default: %(default)s")
    parser.add_argument("--to", type=local_path, required=True, metavar="FILE", help="for the new weights")


def _add_simulation(parser: ArgumentParser, drives: int, steps: int) -> None:
    parser.add_argument("--out", type=local_path, required=True, metavar="DIR", help="for the weights")
    parser.add_argument("--drives", type=number(int, 1), default=drives, help="to simulate; default: %(default)s")
    parser.add_argument("--steps", type=number(int, 1), default=steps, help="default: %(default)s")


def _add_lifter(parser: ArgumentParser) -> None:
    _add_simulation(parser, drives=240, steps=10000)


def _add_denoiser(parser: ArgumentParser) -> None:
    _add_simulation(parser, drives=460, steps=8000)
    # The lifter's drives have seeds from 0, and the benchmarks' from a million.
    purpose = "the first drive's, so that a fine-tune can have new ones; default: %(default)s"
    parser.add_argument("--seed", type=number(int, 0, 2**32), default=1000, help=purpose)
    parser.add_argument("--source", type=address, help="annotated logs in the nuScenes layout, in place of simulation")
    purpose = "with --source: take the truth from the logs signed off in this output"
    parser.add_argument("--reviewed", type=address, metavar="OUT", help=purpose)
    add_logs(parser)
    add_config(parser)
    add_evidence(parser, cache="with the examples")
    parser.add_argument("--examples", type=local_path, metavar="DIR", help="to share between runs; default: in --out")
    parser.add_argument(
        "--start", type=local_path, metavar="WEIGHTS", help="fine-tune these weights, and keep their size"
    )
    sizes = "tiny", "shipped", "small", "base", "paper"
    parser.add_argument("--preset", choices=sizes, default="shipped", help="the model's size; default: %(default)s")
    parser.add_argument("--image-encoder", metavar="MODEL", help="a vision transformer whose features the model reads")
    parser.add_argument("--mode", choices=("joint", "boxes-only"), default="joint", help="default: %(default)s")
    parser.add_argument("--batch", type=number(int, 1), default=128, help="windows per worker; default: %(default)s")
    parser.add_argument("--learning-rate", type=number(float, 0, 1), default=3e-3, help="default: %(default)s")
    parser.add_argument("--workers", type=number(int, 1), help="train on Ray Train with this many, one for each GPU")
    parser.add_argument("--ray", metavar="ADDRESS", help="a Ray cluster to train on")
    parser.add_argument("--no-positional-encoding", action="store_true", help="an ablation")
    parser.add_argument("--no-curriculum", action="store_true", help="an ablation")
