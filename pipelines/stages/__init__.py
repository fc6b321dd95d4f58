"""The stages, as plain functions of one log. They know neither Ray nor Dagster."""
