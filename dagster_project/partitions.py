"""One partition for each log, under its published id."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from dagster import (
    AssetKey,
    AssetRecordsFilter,
    AssetSpec,
    BackfillPolicy,
    DagsterInstance,
    DynamicPartitionsDefinition,
    EventLogRecord,
)

logs = DynamicPartitionsDefinition(name="logs")

# Enough to pay for starting the actors, and few enough that a nightly run soon gets its turn.
LOGS_PER_RUN = 25
# Where their sizes are known, small logs are added until a run has about the bytes of that many nuScenes scenes.
BYTES_PER_RUN, MOST_LOGS_PER_RUN = 1_500_000_000, 500
# What `multi_asset` is given for each step that works on a range of logs.
ON_RAY: dict[str, Any] = {
    "group_name": "splatlabel",
    "can_subset": True,
    "backfill_policy": BackfillPolicy.multi_run(LOGS_PER_RUN),
    "pool": "ray",  # of the steps that take Ray's actors
}


def asset_of_logs(name: str, deps: Sequence[str], description: str) -> AssetSpec:
    return AssetSpec(name, deps=deps, description=description, partitions_def=logs, skippable=True, kinds={"ray"})


def materializations(instance: DagsterInstance, asset: AssetKey, log_id: str, limit: int = 1) -> list[EventLogRecord]:
    """The last ones of a log, newest first."""
    return list(instance.fetch_materializations(AssetRecordsFilter(asset, asset_partitions=[log_id]), limit).records)


def _batches(neighbours: list[str], size_bytes: Mapping[str, int]) -> Iterator[list[str]]:
    batch, total = list[str](), 0
    for key in neighbours:
        total += size_bytes[key]
        if len(batch) == MOST_LOGS_PER_RUN or (len(batch) >= LOGS_PER_RUN and total > BYTES_PER_RUN):
            yield batch
            batch, total = [], size_bytes[key]
        batch.append(key)
    yield batch


def range_tags(keys: Sequence[str], wanted: Mapping[str, int]) -> Iterator[dict[str, str]]:
    """The tags of runs that cover the wanted partitions, given with their bytes. A run can take only neighbours."""
    for neighbours in (list(group) for is_wanted, group in groupby(keys, wanted.__contains__) if is_wanted):
        for batch in _batches(neighbours, wanted):
            first, last = batch[0], batch[-1]
            tags = {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}
            yield {"logs": first if first == last else f"{first} to {last}"} | tags
