"""The day of a drive, as its name or its folders give it."""

import re
from contextlib import suppress
from datetime import date

# 2024-05-01, 2024_05_01, 2024/05/01, or 20240501 with or without the time after it
DATE = re.compile(r"(?<!\d)(20\d\d)([-_/.]?)(\d\d)\2(\d\d)(?:\d{4}|\d{6})?(?!\d)")


def date_in(path: str) -> date | None:
    """The last one, as a recorder's own name follows those of the folders that it was put in."""
    for year, _, month, day in reversed(DATE.findall(path)):
        with suppress(ValueError):
            return date(int(year), int(month), int(day))
    return None
