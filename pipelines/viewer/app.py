"""Starts the viewer, and gives each browser tab its own state."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import viser

from ...storage.output import Output
from ..status import chosen_logs
from .library import Library, Options
from .server import PrivateServer
from .tab import Tab

MAX_LOGS = 2000  # in the page's menu


@contextmanager
def viewer(out: str, options: Options, log_ids: Sequence[str] = (), prefix: str = "", port: int = 0) -> Iterator[str]:
    """Gives the page's address. On leaving, it waits until every correction is published."""
    output, tabs, closing = Output(out), dict[int, Tab](), list[threading.Thread]()
    chosen = [each for each in chosen_logs(output, log_ids, output.log_ids()) if each.startswith(prefix)]
    if len(chosen) > MAX_LOGS:
        print(f"Showing the first {MAX_LOGS:,} of {len(chosen):,} logs; choose others with --prefix or --log.")
    library = Library(output, chosen[:MAX_LOGS], options)
    first = library.open_first()
    warnings.filterwarnings("ignore", "Queued a .* on a closed connection")  # a tab was closed while it was drawn
    server = PrivateServer(port)
    server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
    server.gui.set_panel_label("splatlabel")
    server.scene.configure_default_lights(enabled=False, cast_shadow=False)
    server.scene.configure_environment_map(None)  # nothing here is lit, and a browser takes long to filter one

    @server.on_client_connect
    async def _(client: viser.ClientHandle) -> None:
        tabs[client.client_id] = Tab(client, library, first)

    @server.on_client_disconnect
    async def _(client: viser.ClientHandle) -> None:
        closing.append(tabs.pop(client.client_id).close())

    try:
        yield server.address
    finally:
        for thread in [tab.close() for tab in list(tabs.values())] + closing:
            thread.join()
        server.stop()
        library.close()
