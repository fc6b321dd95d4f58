"""Tell somebody that a run failed. The address is a secret, so it comes from the environment and is never shown."""

import json
import os
from collections.abc import Mapping
from http.client import HTTPException
from itertools import islice
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ..storage.errors import redacted

VARIABLE = "SPLATLABEL_WEBHOOK"
TIMEOUT_S = 15
ATTEMPTS = 3
MAX_LOGS = 100


def notify(run_id: str, out: str, problem: str, causes: Mapping[str, str]) -> None:
    """Does nothing without an address. Chat services show `text`. Raises OSError if it could not be delivered."""
    if not (address := os.environ.get(VARIABLE)):
        return
    if not address.startswith(("https://", "http://")) or "@" in address.split("/")[2]:
        raise OSError(f"{VARIABLE} must be an http(s) address without a user name")
    logs = {log_id: redacted(cause) for log_id, cause in islice(causes.items(), MAX_LOGS)}
    text = redacted(f"splatlabel run {run_id[:8]} into {out} failed: {problem}")
    body = json.dumps({"text": text, "run_id": run_id, "out": redacted(out), "logs": logs}).encode()
    for _ in range(ATTEMPTS):
        try:
            with urlopen(Request(address, body, {"Content-Type": "application/json"}), timeout=TIMEOUT_S):
                return
        except (OSError, ValueError, HTTPException) as error:
            cause = f"status {error.code}" if isinstance(error, HTTPError) else type(error).__name__
    raise OSError(f"{VARIABLE} could not be called: {cause}")
