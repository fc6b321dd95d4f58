"""The errors that users can mend. Their messages are shown as they are, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class BadInput(Exception):
    """A file or a setting cannot be used. The message names it and the cause."""


class Conflict(Exception):
    """Another writer changed an object between our read and our conditional put."""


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
