"""Decide what each log of a source needs, without opening a sensor file or loading a model."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path

from ..storage.digest import digest
from ..storage.errors import BadInput, Conflict
from ..storage.ledger import Ledger, Report, Run, Setback, Standing
from ..storage.output import PIN, Output
from ..storage.records import Origin, Pin, now
from ..storage.sources import open_source
from ..storage.store import open_store, stamps_of
from ..storage.user_files.coco import CocoFile
from ..storage.user_files.proposals import ProposalFile
from .labeling.discovery import named_logs, published_id, why_wait
from .labeling.estimate import Rates
from .labeling.job import Inputs, Job, Unread, kept_outcome
from .labeling.recipe import LastStage, Mode, Need, Recipe, making_of, resolve_calibration, resolve_models
from .runners.task import Outcome, failure
from .settings import Settings
from .stages.observe import images_to_observe

RECENT_LOGS = 200  # for drift and estimates
NIGHTLY_TRIES = 3  # of a log that fails through no fault of its own


@dataclass(frozen=True)
class Selection:
    """Narrows a request to the logs that meet every condition."""

    prefix: str = ""
    since: date | None = None  # of the recording, in UTC; both days count
    until: date | None = None
    failed: bool = False  # only those whose last try failed
    uploaded: bool = False  # only those whose upload is over, as in every nightly run
    may_be_gone: bool = False  # a named log that the source lacks is skipped, and no mistake


@dataclass(frozen=True)
class Request:
    """One call of `splatlabel label` or `backfill`, or one Dagster run."""

    source: str
    out: str
    settings: Settings = field(default_factory=Settings)
    log_ids: Sequence[str] = ()  # all if empty; with or without the source's name in front
    cache: str | None = None
    detections: str | None = None
    proposals: str | None = None
    dry_run: bool = False
    until: LastStage = "publish"
    mode: Mode = "label"
    selection: Selection = Selection()
    run_id: str = field(default_factory=lambda: str(uuid.uuid4()))


def make_recipe(request: Request) -> Recipe:
    settings, out = request.settings, open_store(request.out)
    if not request.proposals:
        settings.classes.check_known()
    models = resolve_models(settings, bool(request.detections), download=not request.dry_run)
    calibration = resolve_calibration(settings, models.ids.denoiser)
    cache = open_store(request.cache).address if request.cache else out.url("cache")
    making = making_of(settings, models.ids, calibration)
    return Recipe(
        request.run_id, out.address, cache, settings, models, calibration, making, request.mode, request.until
    )


class Plan:
    """Building one raises BadInput for what is wrong with the whole request. A log's own fault is its outcome."""

    def __init__(self, request: Request) -> None:
        self.request, settings = request, request.settings
        self.source = open_source(request.source, settings.sampling, settings.source)
        self.output = Output(request.out)
        self.ledger = Ledger(self.output)
        named, gone = self._named()
        self.supplied_key = digest(stamps_of(request.detections), stamps_of(request.proposals))[:16]
        further = settings.classes.prompts
        self.coco = CocoFile(request.detections, self.source.image_paths, further) if request.detections else None
        self.proposals = ProposalFile(request.proposals) if request.proposals else None
        if not request.dry_run:
            self.output.prepare()
        self.recipe = make_recipe(request)
        if request.mode == "nightly":
            self._check_pin()
            named = named if request.log_ids else self._worth_a_look(named)
        self._forgotten = self.output.forgotten()
        entries = self.source.entries(named)
        self._entries = {published_id(settings, log_id): (log_id, entries[log_id]) for log_id in named}
        self._standings = self.ledger.standings(self._entries, write_index=not request.dry_run)
        self.log_ids = [name for name in self._entries if self._is_selected(name)] + gone  # as they are published
        self._is_recorded: set[str] = set()

    def _named(self) -> tuple[list[str], list[str]]:
        """Those that the source has, under its own ids, and those that it has not."""
        settings, prefix = self.request.settings, self.request.selection.prefix
        chosen, gone = named_logs(self.source, settings, self.request.log_ids, self.request.selection.may_be_gone)
        chosen = [each for each in chosen if each.startswith(prefix) or published_id(settings, each).startswith(prefix)]
        if prefix and not chosen:
            first = self.source.log_ids()[0]
            raise BadInput(f"{self.source.address}: no log's id starts with {prefix}; the first is {first}")
        return chosen, gone

    def _worth_a_look(self, log_ids: list[str]) -> list[str]:
        settings = self.request.settings
        if settings.discovery.recheck_days is None:
            return log_ids
        since_s = time.time() - settings.discovery.recheck_days * 86_400
        old = {name for name, stamp in self.ledger.report_stamps().items() if stamp.changed_s < since_s}
        return [log_id for log_id in log_ids if published_id(settings, log_id) not in old]

    def _is_selected(self, name: str) -> bool:
        selection, start = self.request.selection, self._entries[name][1].start
        is_dated = start and (selection.since or start) <= start <= (selection.until or start)
        if (selection.since or selection.until) and not is_dated:
            return False
        return not selection.failed or self._standing(name).state == "failed"

    def _check_pin(self) -> None:
        """The first nightly run sets the pin."""
        models = self.recipe.models.ids
        if not self.request.dry_run and not self.output.pin():
            with suppress(Conflict):
                self.output.store.swap(PIN, Pin(models=models, time=now()).encode(), None)
        if (pin := self.output.pin()) and pin.models != models:
            raise BadInput(
                f"{self.output.store.url(PIN)}: nightly runs are pinned to the model {pin.models}, but this is "
                f"{models}. Go back to that one, or move the pin with `splatlabel pin`."
            )

    def _standing(self, name: str) -> Standing:
        if name not in self._standings:
            standing = Standing()
            with suppress(BadInput):  # a version that is missing is made again, and the job meets any other fault
                look = self.ledger.report if self.request.dry_run else self.ledger.record
                standing = look(name).standing
            self._standings[name] = standing
        return self._standings[name]

    def stamp_key(self, name: str) -> str:
        return digest(self.source.address, self._entries[name][1].stamp)

    @cached_property
    def _recent(self) -> dict[str, Report]:
        return {report.log_id: report for report in self.ledger.recent(RECENT_LOGS)}

    @cached_property
    def _rates(self) -> Rates:
        return Rates.of([report.run for report in self._recent.values() if report.run])

    def steps(self) -> Iterator[Job | Outcome]:
        """For each log in turn: a job, or at once its outcome."""
        for name in self.log_ids:
            try:
                step = self._settled(name) or self._job(name)
                if self.request.dry_run and isinstance(step, Job):
                    step = self._estimate(step)
            except Exception as error:
                step = failure(name, error)
            yield step

    def due(self) -> dict[str, int]:
        """The logs that a run would have to look at, with their bytes."""
        return {name: self._entries[name][1].size_bytes for name in self.log_ids if not self._settled(name)}

    def _need(self, name: str) -> Need | None:
        """None if the log's files may have changed."""
        standing = self._standing(name)
        is_same = standing.stamp_key == self.stamp_key(name) and standing.supplied_key == self.supplied_key
        if not standing.making or not is_same:
            return None
        return self.recipe.need(standing.making, standing.rolled_back, standing.retracted)

    def _settled(self, name: str) -> Outcome | None:
        """The outcome of a log that listings alone show to need no work."""
        if name in self._forgotten:
            return Outcome(name, "skipped", "it was forgotten on request")
        if name not in self._entries:
            return Outcome(name, "skipped", "the source no longer has it")
        standing, is_nightly = self._standing(name), self.request.mode == "nightly"
        if self.request.until == "publish" and self._need(name) == "nothing":
            outcome = kept_outcome(name, standing, self.recipe)
            if not standing.setback or outcome.outdated:  # else its failure is over
                self._is_recorded.add(name)
            return outcome
        entry = self._entries[name][1]
        must_be_quiet = is_nightly or (self.request.selection.uploaded and not entry.whole and not self._need(name))
        if must_be_quiet and (cause := why_wait(entry, self.request.settings.discovery)):
            return Outcome(name, "skipped", cause)
        setback = standing.setback if is_nightly else None
        if setback and setback.stamp_key == self._try_key(name) and (setback.lasting or setback.tries >= NIGHTLY_TRIES):
            self._is_recorded.add(name)
            return Outcome(name, "skipped", f"nothing has changed since its last try: {setback.cause}")
        return None

    def _try_key(self, name: str) -> str:
        return digest(self.stamp_key(name), self.supplied_key)

    def _job(self, name: str) -> Job | Outcome:
        log_id = self._entries[name][0]
        origin = Origin(address=self.source.address, format=self.source.format, log_id=log_id, identity="")
        content: Inputs | Unread | Outcome = Unread(self.source.pending(log_id), origin, self.coco, self.proposals)
        if isinstance(content, Unread) and content.pending.log:
            content = content.read(name, Path())
        if isinstance(content, Outcome):
            return content
        if isinstance(content, Inputs):
            self.output.claim(name, content.origin)
        earlier = [r.version.profile for other, r in self._recent.items() if other != name and r.version]
        earlier = [profile for profile in earlier[-RECENT_LOGS:] if profile]
        return Job(self.recipe, name, self.recipe.out, content, self.stamp_key(name), self.supplied_key, earlier)

    def _estimate(self, job: Job) -> Outcome:
        need = self._need(job.log_id)
        standing = self._standing(job.log_id)
        size = self._entries[job.log_id][1].size_bytes
        frames, images, keyframes = round(size * self._rates.frames), round(size * self._rates.images), ""
        if isinstance(job.content, Inputs):
            log = job.content.log
            frames, images = len(log.frames), len(images_to_observe(log, self.request.settings.detector.max_rate_hz))
            keyframes = f"{sum(frame.is_key for frame in log.frames)} keyframes, "
        is_cached = need and standing.making and standing.making.models.detector == self.recipe.models.ids.detector
        reasons = {"all": "other models or settings", "filter": "only the filter", None: "its files may have changed"}
        why = keyframes + (reasons[need] if standing.stamp_key and need != "nothing" else "new")
        images = 0 if self.coco or is_cached or need == "filter" else images
        size = 0 if need == "filter" and keyframes else size
        return self._rates.planned(job.log_id, why, frames, images, size, need == "filter")

    def record(self, outcome: Outcome) -> None:
        """Bring the log's report up to date."""
        name, run_id, run, setback = outcome.log_id, self.recipe.run_id, None, None
        is_setback = outcome.status == "failed" or outcome.lasting
        is_kept = outcome.status in ("published", "unchanged", "held") or outcome.checks
        if self.request.dry_run or name in self._is_recorded or not (is_setback or is_kept):
            return
        if is_setback:
            before = self.ledger.stored(name).standing.setback
            tries = 1 + (before.tries if before and before.stamp_key == self._try_key(name) else 0)
            facts = {"status": outcome.status, "cause": outcome.detail, "lasting": outcome.lasting, "tries": tries}
            setback = Setback.model_validate(
                facts | {"run_id": run_id, "time": now(), "stamp_key": self._try_key(name)}
            )
        elif outcome.checks:
            amounts = outcome.amounts | {"read_bytes": self._entries[name][1].size_bytes}
            run = Run(run_id=run_id, time=now(), seconds=outcome.seconds, amounts=amounts)
        report = self.ledger.record(name, run, setback=setback)
        if outcome.status == "published":
            self._recent[name] = report
