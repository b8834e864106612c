//! Firebird 3 and later, over its wire protocol.

mod catalog;
mod connect;
mod convert;
mod perform;
mod probe;
mod transaction;

use rsfbclient_core::FbError;

use super::{Database, Dialect, Target, upper_case};
use crate::binder::Syntax;
use crate::error::Error;
use crate::schema::{Column, Type};
use crate::value::Value;

pub(super) const DATABASE: Database = Database {
    names: &["firebird", "firebirdsql"],
    keys: &[],
    configure: Ok(connect::configure),
};

const MOST_DIGITS: u16 = 18;
const TIMESTAMP: Type = Type::Timestamp {
    zoned: false,
    digits: 4,
};

struct Firebird;

impl Dialect for Firebird {
    fn name(&self) -> &'static str {
        "firebird"
    }

    fn syntax(&self) -> Syntax {
        Syntax::default()
    }

    fn placeholder(&self, _: usize, _: Value<'_>) -> String {
        "?".to_owned()
    }

    fn numbers_placeholders(&self) -> bool {
        false
    }

    fn column_type(&self, column: &Column, in_key: bool) -> String {
        match column.ty {
            Type::Decimal(Some((digits @ 1..=MOST_DIGITS, decimals))) if decimals <= digits => {
                return format!("DECIMAL({digits}, {decimals})");
            }
            Type::Bool => "BOOLEAN",
            Type::Int => "BIGINT",
            Type::Float => "DOUBLE PRECISION",
            Type::Blob if in_key => "VARCHAR(255) CHARACTER SET OCTETS",
            Type::Blob => "BLOB SUB_TYPE BINARY",
            Type::Date => "DATE",
            Type::Time => "TIME",
            Type::Timestamp { digits: ..=4, .. } => "TIMESTAMP",
            Type::Timestamp { .. } | Type::Uuid => "VARCHAR(40) CHARACTER SET UTF8",
            // Two of these fit in an index with the default size of page.
            _ if in_key => "VARCHAR(190) CHARACTER SET UTF8",
            _ => "BLOB SUB_TYPE TEXT CHARACTER SET UTF8",
        }
        .to_owned()
    }

    fn fold(&self, name: &str) -> String {
        upper_case::unquoted(name)
    }

    fn unquoted(&self, name: &str) -> String {
        upper_case::unquoted(name)
    }

    fn longest_name(&self) -> usize {
        31
    }

    fn reads_in_pages(&self) -> bool {
        false
    }

    fn limit(&self, select: &str, rows: u64) -> String {
        format!("{select} ROWS {rows}")
    }

    fn compares_rows(&self) -> bool {
        false
    }

    fn add_column(&self, table: &str, definition: &str) -> String {
        format!("ALTER TABLE {table} ADD {definition}")
    }

    fn temporary_name(&self, plain: &str, target: &Target) -> String {
        upper_case::temporary_name(plain, target)
    }
}

fn explain(error: FbError) -> Error {
    /// The client keeps no error's code, but has its own copy of the server's English messages.
    const PASSING: &[&str] = &[
        "deadlock",
        "lock conflict",
        "lock time-out",
        "connection shutdown",
        "connection lost",
        "database shutdown",
        "connection closed by the server",
        "error reading data from the connection",
    ];
    let message = match error {
        FbError::Io(io) => return Error::unavailable(io),
        FbError::Sql { msg, .. } | FbError::Other(msg) => msg.replace('\n', ": "),
    };
    let lower = message.to_lowercase();
    if PASSING.iter().any(|start| lower.starts_with(start)) {
        return Error::unavailable(message);
    }
    Error::failed(message).missing_table(lower.contains("table unknown"))
}
