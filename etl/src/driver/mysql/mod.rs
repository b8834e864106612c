//! MySQL and MariaDB, over prepared statements.

mod catalog;
mod connect;
mod convert;
mod transaction;

use super::{Database, Dialect, list};
use crate::binder::Syntax;
use crate::error::Error;
use crate::schema::{Column, Type};
use crate::value::{Digits, Kind, Value};

pub(super) const DATABASE: Database = Database {
    names: &["mysql", "mariadb"],
    keys: &[],
    configure: Ok(connect::configure),
};

const MOST_DIGITS: u16 = 65;
const MOST_DECIMALS: u16 = 30;

pub(super) struct Mysql {
    /// The options of a new table. The two makes name differently the collation under which all
    /// texts that differ are different keys.
    table_options: &'static str,
}

pub(super) const MYSQL: Mysql = Mysql {
    table_options: " ENGINE = InnoDB COLLATE = utf8mb4_0900_bin",
};
const MARIADB: Mysql = Mysql {
    table_options: " ENGINE = InnoDB COLLATE = utf8mb4_nopad_bin",
};

impl Dialect for Mysql {
    fn name(&self) -> &'static str {
        "mysql"
    }

    fn syntax(&self) -> Syntax {
        Syntax {
            backslash_escapes: true,
            backtick_names: true,
            hash_comments: true,
            ..Syntax::default()
        }
    }

    fn placeholder(&self, _: usize, value: Value<'_>) -> String {
        match value {
            // Sent as text, a decimal would be compared as a float.
            Value::Bytes(Kind::Decimal, text) if convert::unsigned(text).is_none() => {
                let decimals = Digits::parse(text).map_or(0, |digits| digits.fraction.len());
                format!("CAST(? AS DECIMAL({MOST_DIGITS}, {decimals}))")
            }
            _ => "?".to_owned(),
        }
    }

    fn output_placeholder(&self, _: usize, _: Value<'_>) -> String {
        "?".to_owned()
    }

    fn numbers_placeholders(&self) -> bool {
        false
    }

    fn column_type(&self, column: &Column, in_key: bool) -> String {
        match column.ty {
            Type::Decimal(Some((digits @ 1..=MOST_DIGITS, decimals @ ..=MOST_DECIMALS)))
                if decimals <= digits =>
            {
                return format!("DECIMAL({digits}, {decimals})");
            }
            Type::Decimal(None) => "DECIMAL(65, 30)",
            Type::Bool => "BOOLEAN",
            Type::Int => "BIGINT",
            Type::Float => "DOUBLE",
            Type::Blob if in_key => "VARBINARY(255)",
            Type::Blob => "LONGBLOB",
            Type::Date => "DATE",
            Type::Time => "TIME(6)",
            // Not TIMESTAMP, which ends in 2038.
            Type::Timestamp { .. } => "DATETIME(6)",
            Type::Uuid => "CHAR(36)",
            _ if in_key => "VARCHAR(255)",
            _ => "LONGTEXT",
        }
        .to_owned()
    }

    fn fold(&self, name: &str) -> String {
        name.to_lowercase()
    }

    fn quote(&self, name: &str) -> String {
        format!("`{}`", name.replace('`', "``"))
    }

    fn nulls_first(&self, expression: &str) -> String {
        expression.to_owned()
    }

    /// The optimizer uses no index for it.
    fn compares_rows(&self) -> bool {
        false
    }

    fn table_options(&self) -> &'static str {
        self.table_options
    }

    fn commits_ddl(&self) -> bool {
        true
    }

    fn delete_leaves(&self, table: &str) -> Option<String> {
        Some(format!("DELETE IGNORE FROM {table}"))
    }

    fn create_temporary(&self, seen: &str, table: &str, key: &[String]) -> Vec<String> {
        let key = list(key);
        vec![
            format!("DROP TEMPORARY TABLE IF EXISTS {seen}"),
            format!(
                "CREATE TEMPORARY TABLE {seen} (KEY ({key})) SELECT {key} FROM {table} LIMIT 0"
            ),
        ]
    }
}

fn explain(error: mysql::Error) -> Error {
    match error {
        mysql::Error::MySqlError(refusal) => match refusal.code {
            // Too many connections; shutting down; a lock's time-out; a deadlock; a killed or broken connection.
            1040 | 1203 | 1226 | 1053 | 1205 | 1213 | 1927 | 1158..=1161 | 4031 => {
                Error::unavailable(refusal.message)
            }
            code => Error::failed(refusal.message).missing_table(code == 1146),
        },
        // rustls reports a certificate that it will not trust as invalid data.
        mysql::Error::IoError(io) if io.kind() == std::io::ErrorKind::InvalidData => {
            Error::failed(io)
        }
        mysql::Error::IoError(io) => Error::unavailable(io),
        mysql::Error::CodecError(codec)
            if ["certificate", "too large"]
                .iter()
                .any(|part| codec.to_string().contains(part)) =>
        {
            Error::failed(codec)
        }
        mysql::Error::CodecError(codec) => Error::unavailable(codec),
        mysql::Error::DriverError(
            error @ (mysql::DriverError::CouldNotConnect(_) | mysql::DriverError::ConnectTimeout),
        ) => Error::unavailable(error),
        mysql::Error::DriverError(error) => Error::failed(error),
        other => Error::failed(other),
    }
}
