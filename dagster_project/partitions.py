"""One partition for each log, under its published id."""

from collections.abc import Collection, Iterator, Sequence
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

LOGS_PER_RUN = 25  # enough to pay for starting the actors, and few enough that a nightly run soon gets its turn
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


def range_tags(keys: Sequence[str], wanted: Collection[str]) -> Iterator[dict[str, str]]:
    """The tags of runs that cover the wanted partitions. A run can take only neighbours."""
    for neighbours in (list(group) for is_wanted, group in groupby(keys, wanted.__contains__) if is_wanted):
        for start in range(0, len(neighbours), LOGS_PER_RUN):
            batch = neighbours[start : start + LOGS_PER_RUN]
            first, last = batch[0], batch[-1]
            tags = {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}
            yield {"logs": first if first == last else f"{first} to {last}"} | tags
