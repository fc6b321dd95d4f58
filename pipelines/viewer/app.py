"""Starts the viewer, and gives each browser tab its own state."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import viser

from ...storage.errors import BadInput
from ...storage.output import Output
from ..review import Review
from ..status import chosen_logs
from .library import Library, Options
from .server import PrivateServer
from .tab import Tab

MAX_LOGS = 2000  # in the page's menu


def _read_ahead(library: Library, review: Review) -> None:
    """While the user opens the page."""
    with suppress(BadInput, OSError):
        scenery = library.assets(review).scenery
        scenery.stage(scenery.piece_name(int(review.base.timeline.times_ns[0])))


@contextmanager
def viewer(out: str, options: Options, log_ids: Sequence[str] = (), prefix: str = "", port: int = 0) -> Iterator[str]:
    """Gives the page's address. On leaving, it waits until every correction is published."""
    output, tabs = Output(out), dict[int, Tab]()
    chosen = [each for each in chosen_logs(output, log_ids, output.log_ids()) if each.startswith(prefix)]
    if len(chosen) > MAX_LOGS:
        print(f"Showing the first {MAX_LOGS:,} of {len(chosen):,} logs; choose others with --prefix or --log.")
    library = Library(output, chosen[:MAX_LOGS], options)
    review = Review(output, library.first_published())  # what is wrong with OUT shows in the terminal
    threading.Thread(target=_read_ahead, args=(library, review), daemon=True).start()
    server = PrivateServer(port)
    server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
    server.gui.set_panel_label("splatlabel")
    server.scene.configure_default_lights(enabled=False, cast_shadow=False)

    @server.on_client_connect
    async def _(client: viser.ClientHandle) -> None:
        tabs[client.client_id] = Tab(client, library, review.log_id)

    @server.on_client_disconnect
    async def _(client: viser.ClientHandle) -> None:
        tabs.pop(client.client_id).close()

    try:
        yield server.address
    finally:
        for tab in list(tabs.values()):
            tab.close().join()
        library.close()
        server.stop()
