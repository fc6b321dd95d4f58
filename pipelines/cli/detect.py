"""`detect`."""

import sys
from argparse import ArgumentParser, Namespace

from ...storage.errors import BadInput, redacted
from .arguments import add_config, add_logs, address, local_path, number, settings_of


def add_detect(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=address, metavar="SOURCE", help="drive logs, which need no labels or LiDAR")
    parser.add_argument(
        "--weights", type=local_path, required=True, metavar="FILE", help="from `splatlabel train detector`"
    )
    purpose = "a nuScenes submission, which `label --proposals` takes"
    parser.add_argument("--to", type=address, required=True, metavar="RESULTS.json", help=purpose)
    add_logs(parser)
    add_config(parser)
    parser.add_argument("--floor", type=number(float, 0, 1), default=0.1, help="the least score; default: %(default)s")


def run_detect(args: Namespace) -> int:
    from ...storage.sources import open_source
    from ..detection import Rows, detect_log, open_detector, write_results
    from ..labeling.discovery import named_logs

    if not args.to.lower().endswith(".json"):
        raise BadInput(f"{args.to}: the name must end in .json, by which `label --proposals` knows the format")
    settings, network = settings_of(args), open_detector(args.weights)
    source = open_source(args.source, settings.sampling, settings.source)
    results: dict[str, Rows] = {}
    failed = 0
    for log_id in named_logs(source, settings, args.log)[0]:
        try:
            frames = detect_log(network, source.pending(log_id), settings.ingest.max_lost_share, args.floor)
            if taken := frames.keys() & results.keys():
                raise BadInput(f"another log has a frame called {min(taken)}; give each its own results file")
        except BadInput as error:
            print(f"{log_id}: failed: {redacted(error)}", file=sys.stderr)
            failed += 1
            continue
        results |= frames
        print(f"{log_id}: {sum(map(len, frames.values()))} boxes in {len(frames)} frames", flush=True)
    if results:
        write_results(results, args.to)
    return int(failed > 0)
