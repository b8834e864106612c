//! The job that copies one database into the store.

use pagewake_etl_core::config::{Address, Content, Document, Fields, Located, Node};
use pagewake_etl_core::driver::Use;
use pagewake_etl_core::error::{Error, Result};

use super::file::Job;
use super::pipe::{MAX_FETCH_SIZE, MAX_RANGES, TAP_FETCH_SIZE};
use super::spec::{Pipe, SinkSpec, Source, TapSpec, TapTable, Tuning};
use super::{follow, mask, system};

/// The pipe's name in `status` and `reset`, and its place in errors.
const NAME: &str = "sync";

/// What [`Job::sync`] copies, and how.
#[derive(Clone, Debug, Default)]
pub struct SyncOptions {
    tables: Vec<String>,
    exclude: Vec<String>,
    schema: Option<String>,
    masks: Vec<String>,
    cursor: Option<String>,
    trusts_cursor: bool,
    follow: bool,
    accepts_row_security: bool,
    ranges: Option<u32>,
    fetch_size: Option<usize>,
}

impl SyncOptions {
    /// Copies this table or view, or the tables that match a pattern with `*` and `?`. Without any,
    /// all tables are copied.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.tables.push(name.into());
        self
    }

    /// Leaves out this table, or the tables that match a pattern.
    pub fn exclude(mut self, name: impl Into<String>) -> Self {
        self.exclude.push(name.into());
        self
    }

    /// Copies the tables of this schema only, under their bare names.
    pub fn schema(self, name: impl Into<String>) -> Self {
        Self {
            schema: Some(name.into()),
            ..self
        }
    }

    /// Masks a column by the rule `TABLE.COLUMN=null` or `TABLE.COLUMN=hash`. A hash takes its key
    /// from the environment variable `PAGEWAKE_MASK_KEY`.
    pub fn mask(mut self, rule: impl Into<String>) -> Self {
        self.masks.push(rule.into());
        self
    }

    /// After the first copy, reads only what has changed. See [`SyncOptions::verify`].
    pub fn cursor(self, column: impl Into<String>) -> Self {
        Self {
            cursor: Some(column.into()),
            ..self
        }
    }

    /// With a cursor, changes are found by the source's checksums. With `false`, only the rows in
    /// which the column has reached its last value are read, which misses deletions and late
    /// commits.
    pub fn verify(self, verify: bool) -> Self {
        Self {
            trusts_cursor: !verify,
            ..self
        }
    }

    /// Keeps the copy current until the run is stopped, from the source's own log of changes.
    pub fn follow(self, follow: bool) -> Self {
        Self { follow, ..self }
    }

    /// Copies the rows that PostgreSQL's row security shows, instead of failing where it applies.
    pub fn accept_row_security(self, accept: bool) -> Self {
        Self {
            accepts_row_security: accept,
            ..self
        }
    }

    /// Cuts each table with an integer key into this many ranges, to be read in parallel.
    pub fn ranges(self, count: u32) -> Self {
        Self {
            ranges: Some(count),
            ..self
        }
    }

    /// Reads and commits this many rows at a time.
    pub fn fetch_size(self, rows: usize) -> Self {
        Self {
            fetch_size: Some(rows),
            ..self
        }
    }
}

impl Job {
    /// A job whose one pipe, named `sync`, copies a SQLite file or the database at a URL.
    pub fn sync(source: &str, options: SyncOptions) -> Result<Self> {
        let tuning = Tuning {
            fetch_size: options.fetch_size.unwrap_or(TAP_FETCH_SIZE),
            ranges: options.ranges,
            preserve_nulls: false,
            fail_if_empty: false,
            accepts_row_security: options.accepts_row_security,
        };
        if !(1..=MAX_FETCH_SIZE).contains(&tuning.fetch_size) {
            return Err(Error::config(format!(
                "the fetch size has to be from 1 to {MAX_FETCH_SIZE}"
            )));
        }
        if !(1..=MAX_RANGES).contains(&tuning.ranges.unwrap_or(1)) {
            return Err(Error::config(format!(
                "the number of ranges has to be from 1 to {MAX_RANGES}"
            )));
        }
        let located = |value| Located {
            value,
            place: NAME.to_owned(),
        };
        let mut tables = options.tables;
        tables.dedup();
        let tables = tables.into_iter().map(located).map(TapTable::whole);
        let masks = options.masks.iter().map(|rule| mask::parse(rule, NAME));
        let document = connection(source)?;
        let fields = Fields::root(&document)?.about(NAME.to_owned());
        let system = system::read("source".to_owned(), &fields, Use::Source)?;
        let pipe = Pipe {
            name: NAME.to_owned(),
            place: NAME.to_owned(),
            poll_interval: None,
            system: system.name.clone(),
            source: Source::Tap(TapSpec {
                schema: options.schema,
                tables: tables.collect(),
                exclude: options.exclude,
                masks: masks.collect::<Result<_>>()?,
                verify: !options.trusts_cursor || options.cursor.is_none(),
                cursor: options.cursor.map(located),
                follow: options.follow,
                tuning,
            }),
            sink: SinkSpec::in_store(NAME.to_owned(), None, true),
        };
        follow::refuse_conflicts(&pipe, std::slice::from_ref(&system))?;
        Ok(Self {
            store: None,
            log: None,
            key_file: None,
            waits_for_databases: false,
            systems: vec![system],
            pipes: vec![pipe],
        })
    }
}

/// The source as a job file would give it. A file goes by its real path, from wherever it is named.
fn connection(source: &str) -> Result<Document> {
    // Whatever has an account in it may be a mistyped URL, which must not be echoed as a path.
    let has_account = source.contains(':') && source.contains('@') || source.contains("password=");
    let may_be_url = has_account || source.contains("://");
    let file = match Address::scheme_of(source).as_deref() {
        None if may_be_url && !std::path::Path::new(source).exists() => None,
        None => Some(source.to_owned()),
        Some("sqlite") => Some(Address::parse(source)?)
            .filter(|address| address.options.is_empty())
            .and_then(|a| a.database),
        Some(_) => None,
    };
    let (key, text) = match file {
        Some(path) => (
            "path",
            std::fs::canonicalize(&path).map_or(path, |real| real.display().to_string()),
        ),
        None => ("database_url", source.to_owned()),
    };
    let (node, text) = (|content| Node { line: 1, content }, text.into());
    let value = node(Content::Scalar { text, quoted: true });
    let root = node(Content::Map(vec![(key.into(), value)]));
    Ok(Document {
        name: String::new(),
        directory: std::path::PathBuf::new(),
        root,
        vfs: Default::default(),
    })
}
