"""`evaluate`."""

import os
from argparse import ArgumentParser, Namespace

from ...storage.store import Store, open_store
from .arguments import add_config, add_logs, add_out, address, number, settings_of


def add_evaluate(parser: ArgumentParser) -> None:
    add_out(parser)
    parser.add_argument("--truth", "--source", metavar="TABLES", help="annotated nuScenes tables; default: the source")
    add_logs(parser)
    parser.add_argument("--to", metavar="DIR", help="for the report and plots; default: OUT/evaluation")
    parser.add_argument("--no-tracking", action="store_true", help="skip the tracking metrics, which are slow")
    scenes = parser.add_argument_group("fitted scenes")
    scenes.add_argument(
        "--scenes", action="store_true", help="score renders against the source's images, and not labels"
    )
    scenes.add_argument("--shift", type=number(float, 0, 20), default=3.0, metavar="M", help="to the side; default: 3")
    scenes.add_argument(
        "--samples",
        type=number(int, 0),
        default=48,
        metavar="N",
        help="views for the metrics that need a network; default: %(default)s",
    )
    scenes.add_argument("--lanes", type=address, metavar="FILE", help="the true lane markings, for NTL-IoU")
    add_config(parser)


def run_evaluate(args: Namespace) -> int:
    if args.scenes:
        return _evaluate_scenes(args)

    from ..evaluation.report import evaluate
    from .console import print_evaluation

    to = _folder(args)
    print_evaluation(evaluate(args.out, to, args.truth, args.log, not args.no_tracking))
    print(f"Report and plots: {to.address}")
    return 0


def _folder(args: Namespace) -> Store:
    from ...storage.evaluations import FOLDER

    return open_store(args.to or open_store(args.out).url(FOLDER))


def _evaluate_scenes(args: Namespace) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it lists the unused tensors of each model
    from ..evaluation.scenes import SceneTest, evaluate_scenes
    from .console import print_table

    to = _folder(args)
    test = SceneTest(args.truth, args.shift, args.samples, args.lanes, settings_of(args).detector.model)
    report = evaluate_scenes(args.out, args.log, test, to)
    for log_id, groups in report["logs"].items():
        print(f"\n{log_id}", end="")
        print_table(
            "", {name: {kind: row[name] for kind, row in groups.items()} for name in groups[next(iter(groups))]}
        )
    print(*report["not_measured"], f"Report and pictures: {to.address}", sep="\n")
    return 0
