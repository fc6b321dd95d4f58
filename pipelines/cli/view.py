"""`view`: see and correct published labels in a browser."""

import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from .arguments import add_logs, add_out, add_prefix, address, number
from .correct import add_reviewer, author_of


def add_view(parser: ArgumentParser) -> None:
    add_out(parser)
    add_logs(parser)
    add_prefix(parser)
    add_reviewer(parser)
    parser.add_argument(
        "--truth", type=address, metavar="TABLES", help="annotated nuScenes tables; default: the source"
    )
    parser.add_argument("--port", type=number(int, 0, 65535), default=8080, help="on 127.0.0.1; default: %(default)s")


def run_view(args: Namespace) -> int:
    from ..viewer.app import viewer
    from ..viewer.library import Options

    options = Options(author_of(args), args.source, args.truth)
    with viewer(args.out, options, args.log, args.prefix, args.port) as url, suppress(KeyboardInterrupt):
        print(f"Open {url}", flush=True)
        print("Whoever has this address can correct the labels. Ctrl-C ends the viewer.", flush=True)
        while True:
            time.sleep(3600)
    return 0
