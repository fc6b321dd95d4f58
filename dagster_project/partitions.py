"""One partition for each log, under its published id."""

from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from dagster import DynamicPartitionsDefinition

logs = DynamicPartitionsDefinition(name="logs")

LOGS_PER_RUN = 25  # enough to pay for starting the actors, and few enough that a nightly run soon gets its turn


def range_tags(keys: Sequence[str], wanted: Collection[str]) -> Iterator[dict[str, str]]:
    """The tags of runs that cover the wanted partitions. A run can take only neighbours."""
    for neighbours in (list(group) for is_wanted, group in groupby(keys, wanted.__contains__) if is_wanted):
        for start in range(0, len(neighbours), LOGS_PER_RUN):
            batch = neighbours[start : start + LOGS_PER_RUN]
            first, last = batch[0], batch[-1]
            tags = {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}
            yield {"logs": first if first == last else f"{first} to {last}"} | tags
