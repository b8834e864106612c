//! An ETL job that appends a source's rows to the store, where each must arrive exactly once.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use pagewake::rusqlite::Connection;
use pagewake_etl::{Job, RunOptions};

use super::{Stop, World};

const JOB: &str = "
data_receiver:
  - data_receiver_name: events
    protocol: sql
    poll_interval: 1
    connections: [{ database_url: 'sqlite:///source.db' }]
    streams:
      - asset: a
        stream_type: b
        table: copied
        query: SELECT id FROM events WHERE id > :id ORDER BY id LIMIT 5
        state_fields: [{ column_name: id, data_type: integer }]
";

pub struct Copying {
    directory: PathBuf,
    source_rows: u32,
    /// How many rows the store had when a job last ended well.
    acknowledged_rows: u32,
}

impl Copying {
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.into(),
            source_rows: 0,
            acknowledged_rows: 0,
        }
    }

    fn grow_source(&mut self, rows: u32) -> Result<Job> {
        self.source_rows += rows;
        Connection::open(self.directory.join("source.db"))?.execute_batch(&format!(
            "PRAGMA synchronous = OFF; CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY);
             WITH RECURSIVE s(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM s LIMIT {})
             INSERT OR IGNORE INTO events SELECT i FROM s",
            self.source_rows
        ))?;
        Ok(Job::parse(JOB, &self.directory)?)
    }

    /// The store must have the source's first rows, each once.
    pub fn check(&self, db: &Connection) -> Result<(), Stop> {
        let counts = "SELECT count(*), count(DISTINCT id), ifnull(max(id), 0) FROM copied";
        let (rows, distinct, last): (u32, u32, u32) =
            match db.table_exists(Some("main"), "copied")? {
                true => db.query_row(counts, [], |row| row.try_into())?,
                false => (0, 0, 0),
            };
        if rows != distinct || rows != last || rows < self.acknowledged_rows {
            let wanted = self.acknowledged_rows;
            return Err(anyhow!("exactly once: {rows} rows, {distinct} distinct, up to id {last}, of {wanted} or more").into());
        }
        Ok(())
    }
}

impl World {
    pub(super) fn copy(&mut self, rows: u32) -> Result<(), Stop> {
        self.hang_up()?;
        let job = self.copying.grow_source(rows)?;
        self.tally.count("ETL jobs");
        let ran = job.run(&self.primary.store, &RunOptions::default().once(true));
        ran.map_err(|error| Stop::Store(error.to_string()))?;
        self.copying.acknowledged_rows = self.copying.source_rows;
        self.copying.check(&*self.primary.store.connect()?)
    }
}
