"""An audit folder: pictures of randomly drawn frames, a sheet for the verdicts, and the scores that it hides."""

import csv
import io
from itertools import dropwhile

from ..errors import reading
from ..records import Document, Part
from ..store import Store

SHEET, DRAW = "sheet.csv", "draw.json"
MAX_SHEET_BYTES = 16 << 20
VERDICTS: dict[str, bool | None] = {
    **dict.fromkeys(("yes", "y", "true", "1"), True),
    **dict.fromkeys(("no", "n", "false", "0"), False),
    "hidden": None,  # no sensor shows the place, so the box counts neither way
}


class DrawnBox(Part):
    track_uuid: str
    category: str
    centre_m: tuple[float, float, float]
    raw_score: float


class DrawnFrame(Part):
    picture: str
    log_id: str
    version_id: str
    frame_id: str
    timestamp_ns: int
    boxes: dict[str, DrawnBox]  # by their names in the sheet


class Draw(Document):
    denoiser: str
    frames: list[DrawnFrame]


def write_audit(folder: Store, draw: Draw) -> None:
    text = io.StringIO()
    sheet = csv.writer(text)
    sheet.writerow(["box", "right", "picture", "category", "forward_m", "left_m"])
    for frame in draw.frames:
        for name, box in frame.boxes.items():
            sheet.writerow([name, "", frame.picture, box.category, *(f"{value:.1f}" for value in box.centre_m[:2])])
    folder.write(DRAW, draw.encode())
    folder.write(SHEET, text.getvalue().encode())


def read_verdicts(data: bytes) -> dict[str, bool | None]:
    """The filled rows. Only two columns are read, so it does not matter how a spreadsheet spelt the numbers."""
    lines = list(dropwhile(lambda line: "right" not in line, data.decode("utf-8-sig").lower().splitlines())) or [""]
    try:
        cut = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count))
        header, *rows = ([cell.strip() for cell in row] for row in cut)
    except csv.Error as error:
        raise ValueError(error) from error
    if header.count("box") != 1 or header.count("right") != 1:
        raise ValueError("needs one column called box and one called right")
    verdicts: dict[str, bool | None] = {}
    for row in rows:
        cells = dict(zip(header, row, strict=False))
        name, verdict = cells.get("box", ""), cells.get("right", "")
        if verdict and verdict not in VERDICTS:
            raise ValueError(f"box {name!r}: right must be yes, no or hidden, not {verdict!r}")
        if verdict and verdicts.setdefault(name, VERDICTS[verdict]) != VERDICTS[verdict]:
            raise ValueError(f"box {name!r} has two different verdicts")
    return verdicts


def read_audit(folder: Store) -> tuple[Draw, list[list[tuple[DrawnBox, bool]]]]:
    """The frames that were audited. One that was begun must be whole, since skipping hard boxes would bias the fit."""
    with reading(folder.url(DRAW)):
        draw = Draw.load(folder, DRAW)
    with reading(folder.url(SHEET)):
        verdicts, audited = read_verdicts(folder.read(SHEET, MAX_SHEET_BYTES)), []
        if unknown := verdicts.keys() - {name for frame in draw.frames for name in frame.boxes}:
            raise ValueError(f"box {min(unknown)!r} is not one of this draw")
        for frame in (frame for frame in draw.frames if frame.boxes.keys() & verdicts.keys()):
            if open_boxes := [name for name in frame.boxes if name not in verdicts]:
                raise ValueError(f"{', '.join(open_boxes)}: no verdict, though others of {frame.picture} have one")
            audited.append([(box, right) for name, box in frame.boxes.items() if (right := verdicts[name]) is not None])
    return draw, audited
