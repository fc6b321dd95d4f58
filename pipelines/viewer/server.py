"""viser's server, for its user alone. As it comes, it obeys any page that opens a WebSocket to its port."""

import logging
import secrets
from http import HTTPStatus
from typing import Any
from unittest.mock import patch

import viser
import websockets.asyncio.server as websockets
from websockets.http11 import Request, Response

HOST = "127.0.0.1"
HEADERS = {
    # viser's page is one file, which unpacks its scripts and workers when it runs.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' blob: data:; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}


class PrivateServer(viser.ViserServer):
    """Answers only at a secret path, which other pages and other users of the machine do not know."""

    def __init__(self, port: int) -> None:
        """If the port is taken, the next free one is used."""
        secret, serve, guarded = secrets.token_urlsafe(16), websockets.serve, []

        def guarded_serve(*args: Any, process_request: Any, **options: Any) -> Any:
            def check(connection: websockets.ServerConnection, request: Request) -> Response | None:
                own = [f"http://{host}" for host in request.headers.get_all("Host")]
                path = request.path.partition("?")[0].strip("/")
                is_ours = all(origin in own for origin in request.headers.get_all("Origin"))
                if not is_ours or not secrets.compare_digest(path.encode(errors="replace"), secret.encode()):
                    return connection.respond(
                        HTTPStatus.FORBIDDEN, "Open the address that `splatlabel view` printed.\n"
                    )
                page: Response | None = process_request(connection, Request("/", request.headers))
                if page:
                    page.headers.update(HEADERS)
                return page

            guarded.append(True)
            return serve(*args, process_request=check, **options)

        logging.getLogger("websockets.server").setLevel(logging.CRITICAL)  # it takes each answer but 101 for an error
        with patch.object(websockets, "serve", guarded_serve), patch("rich.print"):  # viser has no hook for either
            super().__init__(HOST, port, verbose=False)
        if not guarded:
            self.stop()
            raise OSError(
                f"viser {viser.__version__} cannot be kept private; install the version that splatlabel names"
            )
        self.address = f"http://{HOST}:{self.get_port()}/{secret}/"

    def stop(self) -> None:
        with patch("rich.print"):
            super().stop()

    def request_share_url(self, verbose: bool = True) -> None:
        """That would open a tunnel to a public relay."""
