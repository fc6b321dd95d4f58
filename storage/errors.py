"""The errors that users can mend. Their messages are shown as they are, without a traceback."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "RAY_AUTH_TOKEN", "SPLATLABEL_WEBHOOK")
MIN_SECRET_LENGTH = 8  # a shorter one is likely to be an ordinary word of the message too


class BadInput(Exception):
    """A file or a setting cannot be used. The message names it and the cause."""


class Conflict(Exception):
    """Another writer changed an object between our read and our conditional put."""


def no_such_log(address: str, log_id: str, known: Iterable[str]) -> BadInput:
    nearest = "".join(f"; the nearest is {name}" for name in get_close_matches(log_id, known, 1, 0))
    return BadInput(f"{address}: has no log {log_id}{nearest}")


def redacted(message: object) -> str:
    """A message that may be logged: without the environment's secrets, or the passwords and signatures of URLs."""
    text = str(message)
    for secret in (os.environ.get(name, "") for name in SECRET_VARIABLES):
        text = text.replace(secret, "***") if len(secret) >= MIN_SECRET_LENGTH else text
    text = re.sub(r"://[^\s/@]*@", "://***@", text)
    return re.sub(r"(https?://[^\s?]{1,2000}\?)[^\s\"']+", r"\1***", text)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Blame the named file for whatever goes wrong while its content is taken apart."""
    try:
        yield
    except FileNotFoundError as error:
        raise BadInput(f"{name}: no such file") from error
    except IsADirectoryError as error:
        raise BadInput(f"{name}: is a folder, not a file") from error
    except KeyError as error:
        raise BadInput(f"{name}: {error} is missing") from error
    except RecursionError as error:
        raise BadInput(f"{name}: nested too deeply") from error
    except (TypeError, AttributeError) as error:
        raise BadInput(f"{name}: a value is null or of the wrong type ({error})") from error
    except (ValueError, IndexError, OverflowError) as error:
        raise BadInput(f"{name}: {error}") from error
