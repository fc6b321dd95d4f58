"""Label tables between the standard class names and a user's own."""

from collections.abc import Mapping

import pyarrow as pa

from ..models.naming import Naming
from .tables import with_column


def with_standard_names(table: pa.Table, naming: Naming) -> pa.Table:
    """Of a `labels` or `review` table. Its rows stay as they are."""
    if not naming.names:
        return table
    pairs = zip(table["category"].to_pylist(), table["track_uuid"].to_pylist(), strict=True)
    return with_column(table, "category", [naming.standard(*pair) for pair in pairs])


def with_published_names(tables: Mapping[str, pa.Table], naming: Naming) -> tuple[dict[str, pa.Table], Naming]:
    """Of three tables that have no box of a dropped class. The new naming leads back from them."""
    named, tracks = dict(tables), set()
    for name in ("labels", "review"):
        standard = tables[name]["category"].to_pylist()
        tracks |= set(zip(tables[name]["track_uuid"].to_pylist(), standard, strict=True))
        named[name] = with_column(tables[name], "category", list(map(naming.published, standard)))
    covered = list(map(naming.classes, tables["frames"]["covered_classes"].to_pylist()))
    named["frames"] = with_column(tables["frames"], "covered_classes", covered)
    return named, naming.remembering(sorted(tracks))
