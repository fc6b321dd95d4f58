"""`status` and `compare`."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from .arguments import add_logs, add_out, address


def add_status(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    parser.add_argument("--json", action="store_true", help="for programs")


def run_status(args: Namespace) -> int:
    from ..status import open_output, status
    from .status_console import print_status

    return _show(status(open_output(args.out), args.log), args.json, print_status)


def add_compare(parser: ArgumentParser) -> None:
    add_status(parser)
    parser.add_argument("trial", type=address, metavar="TRIAL", help="an output that the new model labelled")


def run_compare(args: Namespace) -> int:
    from ..evaluation.trial import compare_outputs
    from ..status import open_output
    from .status_console import print_comparison

    return _show(compare_outputs(open_output(args.out), open_output(args.trial), args.log), args.json, print_comparison)


def _show(report: dict[str, Any], as_json: bool, in_words: Callable[[dict[str, Any]], None]) -> int:
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        in_words(report)
    return 0
