//! Turns the log's tuples into the values that a query of the table would give.
//!
//! The log has values in the binary form that a copy reads, so the same decoders serve. The server
//! is asked for the rest: types that a copy has it convert, and generated columns, which are not
//! logged.

use pagewake_etl_core::data::{Batch, OwnedValue, Value};
use pagewake_etl_core::driver::{Changes, LoggedTable, Operation, Transaction};
use pagewake_etl_core::error::{Error, Result};
use pagewake_etl_core::schema::OWN_PREFIX;
use pagewake_etl_core::sql::{Dialect, list};
use pg_walstream::protocol::{ColumnData, ColumnInfo, TupleData};
use tokio_postgres::types::{ToSql, Type as PgType};

use crate::postgresql::catalog::{WITH_FAMILY, named};
use crate::postgresql::connection::Connection;
use crate::postgresql::decode::{self, Decoder, Reading};
use crate::postgresql::dialect::Postgresql;
use crate::postgresql::rows::{Raw, converted, malformed, push_cell};

const QUERY_VALUES: usize = 2000;

const ATTRIBUTES: &str = "
    SELECT attrelid::bigint, attname::text, atttypid::bigint, atttypmod, format_type(atttypid, atttypmod),
        coalesce(' COLLATE ' || nullif(attcollation, 0)::regcollation::text, ''), pg_get_expr(adbin, adrelid),
        (SELECT json_agg(input.attname)::text FROM pg_catalog.pg_attribute input WHERE input.attrelid = a.attrelid
         AND input.attgenerated = '' AND strpos(adbin::text, concat(':varattno ', input.attnum, ' ')) > 0)
    FROM pg_catalog.pg_attribute a
    LEFT JOIN pg_catalog.pg_attrdef ON adrelid = attrelid AND adnum = attnum AND attgenerated != ''
    WHERE attrelid = to_regclass(:name) AND attnum > 0 AND NOT attisdropped ORDER BY attnum";

/// A column that the log has.
struct Sent {
    name: String,
    type_id: i64,
    modifier: i64,
    /// Without its domain.
    base: PgType,
    collation: String,
}

/// Where a column of the copy gets its values. Numbers are places in a tuple.
enum Origin {
    Decoded(usize, Decoder),
    /// The server computes it from these.
    Computed(Vec<usize>),
}

#[derive(Default)]
pub(super) struct Relation {
    pub oid: u32,
    pub partitions: Vec<u32>,
    sent: Vec<Sent>,
    /// Empty if the table is no longer the one that was copied.
    origins: Vec<Origin>,
    /// The expression of each computed column, and how its result is read.
    expressions: Vec<String>,
    readings: Vec<Reading>,
    /// The places of the replica identity, once the log has announced them. `None` is the whole row.
    identity: Option<Option<Vec<usize>>>,
}

/// One table's changes, as the log has them.
#[derive(Default)]
pub(super) struct Gathered {
    tuples: Vec<Vec<ColumnData>>,
    operations: Vec<Operation>,
}

impl Gathered {
    pub fn insert(&mut self, new: TupleData) {
        self.push(Operation::Insert, new);
    }

    pub fn delete(&mut self, old: TupleData) {
        self.push(Operation::Delete, old);
    }

    pub fn truncate(&mut self) {
        self.operations.push(Operation::Truncate);
    }

    /// A large value that has not changed is left out of the new tuple, but the old may have it.
    pub fn update(&mut self, old: Option<TupleData>, mut new: TupleData) {
        let has_old = old.is_some();
        if let Some(old) = old {
            for (new, old) in new.columns.iter_mut().zip(&old.columns) {
                if new.is_unchanged() && old.is_binary() {
                    new.clone_from(old);
                }
            }
            self.tuples.push(old.columns.into_vec());
        }
        let unchanged = Vec::new();
        self.push(Operation::Update { has_old, unchanged }, new);
    }

    fn push(&mut self, operation: Operation, tuple: TupleData) {
        self.operations.push(operation);
        self.tuples.push(tuple.columns.into_vec());
    }
}

impl Origin {
    fn inputs(&self) -> &[usize] {
        match self {
            Self::Decoded(place, _) => std::slice::from_ref(place),
            Self::Computed(places) => places,
        }
    }
}

fn cannot_tell() -> Error {
    Error::failed("the log does not have all that is needed to apply a change")
}

impl Relation {
    pub fn describe(
        tx: &mut dyn Transaction,
        connection: &Connection,
        table: &LoggedTable,
    ) -> Result<Self> {
        let attributes = tx.fetch(ATTRIBUTES, &named(&table.name))?;
        let family = format!("{WITH_FAMILY} SELECT oid::bigint FROM family");
        let partitions = tx.fetch(&family, &named(&table.name))?.concat();
        let int = |value: &OwnedValue| value.borrow().as_int().unwrap_or(0);
        let nulls = list(
            attributes
                .iter()
                .map(|row| format!("NULL::{}", row[4].to_text())),
        );
        let described = connection.wait(connection.client.prepare(&format!("SELECT {nulls}")))?;
        let attributes: Vec<_> = attributes.iter().zip(described.columns()).collect();
        let logged = attributes
            .iter()
            .filter(|(row, _)| row[6] == OwnedValue::Null);
        let sent = logged.map(|(row, column)| Sent {
            name: row[1].to_text(),
            type_id: int(&row[2]),
            modifier: int(&row[3]),
            base: column.type_().clone(),
            collation: row[5].to_text(),
        });
        let mut relation = Self {
            oid: attributes.first().map_or(0, |(row, _)| int(&row[0]) as u32),
            partitions: Vec::from_iter(partitions.iter().map(|oid| int(oid) as u32)),
            sent: sent.collect(),
            ..Self::default()
        };
        let place = |name: &String| relation.sent.iter().position(|sent| sent.name == *name);
        for wanted in &table.columns {
            let mut alike = attributes
                .iter()
                .filter(|(row, _)| row[1].to_text() == wanted.name);
            let Some((row, column)) = alike.next() else {
                relation.origins.clear();
                break;
            };
            let reading = decode::reading(column);
            let (expression, inputs) = match (place(&wanted.name), reading.conversion) {
                (Some(place), None) => {
                    relation
                        .origins
                        .push(Origin::Decoded(place, reading.decoder));
                    continue;
                }
                (Some(place), Some(_)) => (Postgresql.quote(&wanted.name), vec![place]),
                (None, _) => {
                    let inputs: Vec<String> =
                        serde_json::from_str(&row[7].to_text()).unwrap_or_default();
                    let cast = format!("CAST(({}) AS {})", row[6].to_text(), row[4].to_text());
                    (cast, inputs.iter().filter_map(place).collect())
                }
            };
            relation.origins.push(Origin::Computed(inputs));
            relation.expressions.push(expression);
            relation.readings.push(reading);
        }
        Ok(relation)
    }

    /// For fuzzing: a table whose catalog agrees with the log, and which has nothing to compute.
    pub fn described_by(columns: &[ColumnInfo]) -> Self {
        let mut relation = Self::default();
        for (place, column) in columns.iter().enumerate() {
            let base = PgType::from_oid(column.type_id).unwrap_or(PgType::BYTEA);
            let reading = decode::reading_of(&column.name, &base, column.type_modifier);
            (relation.origins).push(Origin::Decoded(place, reading.decoder));
            relation.sent.push(Sent {
                name: column.name.to_string(),
                type_id: column.type_id.into(),
                modifier: column.type_modifier.into(),
                base,
                collation: String::new(),
            });
        }
        relation
    }

    /// Takes the log's description of the table. False if its tuples cannot be used.
    pub fn announce(&mut self, replica_identity: u8, columns: &[ColumnInfo]) -> bool {
        let theirs = columns
            .iter()
            .map(|c| (&*c.name, c.type_id.into(), c.type_modifier.into()));
        let is_same = theirs.eq(self.sent.iter().map(|c| (&*c.name, c.type_id, c.modifier)));
        let keys = (0..columns.len()).filter(|&place| columns[place].is_key());
        let identity = (replica_identity != b'f').then(|| keys.collect());
        if !is_same || *self.identity.get_or_insert(identity.clone()) != identity {
            self.origins.clear();
        }
        !self.origins.is_empty()
    }

    /// The columns of the copy that hold the replica identity. Empty unless it has them all.
    fn copied_identity(&self) -> Option<Vec<usize>> {
        let copied = |&place: &usize| {
            let name = Postgresql.quote(&self.sent[place].name);
            let mut expressions = self.expressions.iter();
            self.origins.iter().position(|origin| match origin {
                Origin::Decoded(own, _) => *own == place,
                Origin::Computed(_) => expressions.next() == Some(&name),
            })
        };
        let places = self.identity.as_ref()?.as_ref()?;
        Some(Option::from_iter(places.iter().map(copied)).unwrap_or_default())
    }

    /// The columns of the copy that a tuple leaves as they are.
    fn unchanged(&self, tuple: &[ColumnData]) -> Result<Vec<usize>> {
        let mut unchanged = Vec::new();
        for (index, origin) in self.origins.iter().enumerate() {
            let inputs = origin.inputs();
            match inputs
                .iter()
                .filter(|&&place| tuple[place].is_unchanged())
                .count()
            {
                0 => {}
                left_out if left_out == inputs.len() => unchanged.push(index),
                _ => return Err(cannot_tell()),
            }
        }
        Ok(unchanged)
    }

    /// Fails with [`Error::failed`] if the table has to be copied again.
    pub fn convert(
        &self,
        connection: &Connection,
        table: usize,
        gathered: Gathered,
    ) -> Result<Changes> {
        self.convert_with(table, gathered, |tuples| self.compute(connection, tuples))
    }

    pub fn convert_with(
        &self,
        table: usize,
        gathered: Gathered,
        compute: impl FnOnce(&[Vec<ColumnData>]) -> Result<Batch>,
    ) -> Result<Changes> {
        let Gathered {
            tuples,
            mut operations,
        } = gathered;
        let is_usable = |tuple: &Vec<ColumnData>| {
            tuple.len() == self.sent.len() && !tuple.iter().any(ColumnData::is_text)
        };
        if self.origins.is_empty() || self.identity.is_none() || !tuples.iter().all(is_usable) {
            return Err(cannot_tell());
        }
        let (identity, mut row) = (self.copied_identity(), 0);
        for operation in &mut operations {
            match operation {
                Operation::Truncate => continue,
                Operation::Update { has_old, unchanged } => {
                    row += usize::from(*has_old);
                    *unchanged = self.unchanged(&tuples[row])?;
                }
                // An update that moves a row between partitions, or into a publication, is an insert.
                _ if !self.unchanged(&tuples[row])?.is_empty() => return Err(cannot_tell()),
                _ => {}
            }
            row += 1;
        }
        let computed = compute(&tuples)?;
        let mut rows = Batch::new(self.origins.len());
        for (row, tuple) in tuples.iter().enumerate() {
            let mut results = 0..;
            for origin in &self.origins {
                match origin {
                    Origin::Decoded(place, decoder) if tuple[*place].is_binary() => decoder
                        .push(&mut rows, tuple[*place].as_bytes())
                        .ok_or_else(malformed)?,
                    Origin::Decoded(..) => rows.push(Value::Null),
                    Origin::Computed(_) => {
                        rows.push(computed.get(row, results.next().unwrap_or(0)))
                    }
                }
            }
        }
        Ok(Changes {
            table,
            identity,
            rows,
            operations,
        })
    }

    /// The computed columns of each tuple.
    fn compute(&self, connection: &Connection, tuples: &[Vec<ColumnData>]) -> Result<Batch> {
        let mut computed = Batch::new(self.readings.len());
        if self.readings.is_empty() {
            return Ok(computed);
        }
        let is_input = |place: &usize| {
            let uses = |origin: &Origin| matches!(origin, Origin::Computed(inputs) if inputs.contains(place));
            self.origins.iter().any(uses)
        };
        let inputs: Vec<usize> = (0..self.sent.len()).filter(is_input).collect();
        for tuples in tuples.chunks((QUERY_VALUES / inputs.len().max(1)).max(1)) {
            let values = tuples
                .iter()
                .flat_map(|tuple| inputs.iter().map(move |&place| (place, &tuple[place])));
            let values: Vec<_> = values
                .map(|(place, data)| {
                    (
                        data.is_binary().then(|| Raw(data.as_bytes())),
                        &self.sent[place].base,
                    )
                })
                .collect();
            let typed = values
                .iter()
                .map(|(raw, ty)| (raw as &(dyn ToSql + Sync), (*ty).clone()));
            let (sql, typed) = (self.query(&inputs, tuples.len()), Vec::from_iter(typed));
            for row in connection.wait(connection.client.query_typed(&sql, &typed))? {
                for (index, reading) in self.readings.iter().enumerate() {
                    push_cell(&mut computed, reading.decoder, &row, index)?;
                }
            }
        }
        Ok(computed)
    }

    /// Takes the `inputs` of this many rows as its parameters.
    fn query(&self, inputs: &[usize], rows: usize) -> String {
        let inputs = inputs.iter().map(|&place| &self.sent[place]);
        let row = |row: usize| {
            let parameters = inputs.clone().zip(row * inputs.len() + 1..);
            let parameters =
                parameters.map(|(sent, number)| format!(", ${number}{}", sent.collation));
            format!("({row}{})", String::from_iter(parameters))
        };
        let names = String::from_iter(
            inputs
                .clone()
                .map(|sent| format!(", {}", Postgresql.quote(&sent.name))),
        );
        let sql = format!(
            "SELECT {} FROM (VALUES {}) v ({OWN_PREFIX}row{names}) ORDER BY {OWN_PREFIX}row",
            list(&self.expressions),
            list((0..rows).map(row))
        );
        converted(&sql, &self.readings).unwrap_or(sql)
    }
}
