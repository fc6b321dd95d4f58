"""One partition for each log, under its published id."""

from dagster import DynamicPartitionsDefinition

logs = DynamicPartitionsDefinition(name="logs")
