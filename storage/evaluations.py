"""The folder that `evaluate` writes to by default. Labels and scenes are scored apart, each of any choice of logs."""

import json
from contextlib import suppress

from .output import Output, file_name

FOLDER, METRICS, SCENES, TRACKING = "evaluation", "metrics.json", "scenes.json", "tracking.json"
_SHEET = "scene-"


def scene_sheet(log_id: str) -> str:
    return f"{_SHEET}{file_name(log_id)}.jpg"


def evaluations_of(output: Output, log_id: str) -> list[str]:
    """The keys of the files that may hold the log's boxes or images."""
    names = {key.removeprefix(f"{FOLDER}/") for key in output.store.walk(FOLDER)}

    def may_have_scored(report: str) -> bool:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return log_id in json.loads(output.store.read(f"{FOLDER}/{report}"))["versions"]
        return True

    own = {scene_sheet(log_id)}
    if SCENES in names and may_have_scored(SCENES):
        own.add(SCENES)
    of_labels = {name for name in names if name != SCENES and not name.startswith(_SHEET)}
    if of_labels and may_have_scored(METRICS):
        own |= of_labels
    # A later run without tracking leaves this file as it was. Its tracks' ids are LOG/NUMBER.
    elif TRACKING in names and json.dumps(f"{log_id}/")[:-1].encode() in output.store.read(f"{FOLDER}/{TRACKING}"):
        own.add(TRACKING)
    return [f"{FOLDER}/{name}" for name in sorted(own & names)]
