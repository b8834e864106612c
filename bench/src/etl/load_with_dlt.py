"""Copies the table `events` into ./copy.db with dlt, on its fast Arrow route."""

import os

import dlt
from dlt.sources.sql_database import sql_table

url = os.environ["SOURCE_URL"].replace("postgresql:", "postgresql+psycopg2:", 1)
pipeline = dlt.pipeline(
    pipeline_name="bench",
    destination=dlt.destinations.sqlalchemy("sqlite:///copy.db"),
    dataset_name="main",
)
pipeline.run(sql_table(url, table="events", backend="pyarrow"))
