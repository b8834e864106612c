//! What the fuzz targets ask of the parsers of logical replication.

use bytes::Bytes;
use pagewake_etl_core::data::{Batch, Kind, Value};
use pagewake_etl_core::driver::Operation;
use pg_walstream::LogicalReplicationParser;
use pg_walstream::protocol::{LogicalReplicationMessage as Message, parse_keepalive_message};

use super::position::Position;
use super::values::{Gathered, Relation};

/// The plugin's messages about one table, each after two bytes of length. The changes must be
/// refused, or have exactly the rows that their operations take, with decimals that are numbers.
pub fn pgoutput(mut input: &[u8]) {
    if let Ok(position) = Position::parse(&String::from_utf8_lossy(input)) {
        let stored = position.to_string();
        assert_eq!(Position::parse(&stored).unwrap().to_string(), stored);
    }
    let mut parser = LogicalReplicationParser::with_protocol_version(1);
    let (mut table, mut gathered) = (None, Gathered::default());
    while let Some((length, rest)) = input.split_first_chunk()
        && let Some((data, rest)) = rest.split_at_checked(u16::from_le_bytes(*length).into())
    {
        input = rest;
        parse_keepalive_message(data).ok();
        let parsed = parser.parse_wal_message_bytes(Bytes::copy_from_slice(data));
        match parsed.map(|parsed| parsed.message) {
            Ok(Message::Relation {
                replica_identity,
                columns,
                ..
            }) => {
                let table = table.get_or_insert_with(|| Relation::described_by(&columns));
                table.announce(replica_identity, &columns);
            }
            Ok(Message::Insert { tuple, .. }) => gathered.insert(tuple),
            Ok(Message::Update {
                old_tuple,
                new_tuple,
                ..
            }) => gathered.update(old_tuple, new_tuple),
            Ok(Message::Delete { old_tuple, .. }) => gathered.delete(old_tuple),
            Ok(Message::Truncate { .. }) => gathered.truncate(),
            _ => {}
        }
    }
    let table = table.unwrap_or_default();
    let Ok(changes) = table.convert_with(0, gathered, |_| Ok(Batch::new(0))) else {
        return;
    };
    let taken = changes.operations.iter().map(|operation| match operation {
        Operation::Truncate => 0,
        Operation::Update { has_old: true, .. } => 2,
        _ => 1,
    });
    assert_eq!(taken.sum::<usize>(), changes.rows.len());
    for value in (0..changes.rows.len()).flat_map(|row| changes.rows.row(row)) {
        if let Value::Bytes(Kind::Decimal, text) = value {
            str::from_utf8(text).unwrap().parse::<f64>().unwrap();
        }
    }
}
