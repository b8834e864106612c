//! The suite's SQL in each database's words.

use super::{Make, Trial};

/// Text that is hard to carry.
pub const AWKWARD: &str = "d'Arc \"é\" ж 😀 ; -- ? :a";

impl Trial {
    /// Creates `$t`. In `columns`, `{int}` and its like stand for types.
    pub fn create(&self, columns: &str) {
        let names = [
            "int",
            "text",
            "decimal",
            "float",
            "timestamp",
            "bytes",
            "bool",
        ];
        let types = match self.make {
            Make::Sqlite => [
                "INTEGER", "TEXT", "TEXT", "REAL", "DATETIME", "BLOB", "BOOLEAN",
            ],
            Make::Postgresql | Make::Odbc | Make::Kerberos => [
                "bigint",
                "varchar(60)",
                "numeric(18,4)",
                "float8",
                "timestamp",
                "bytea",
                "boolean",
            ],
            Make::Mysql => [
                "BIGINT",
                "VARCHAR(60)",
                "DECIMAL(18,4)",
                "DOUBLE",
                "DATETIME(3)",
                "BLOB",
                "BOOLEAN",
            ],
            Make::Firebird => [
                "BIGINT",
                "VARCHAR(60)",
                "NUMERIC(18,4)",
                "DOUBLE PRECISION",
                "TIMESTAMP",
                "BLOB",
                "BOOLEAN",
            ],
            Make::BigQuery => [
                "INTEGER",
                "STRING_TEXT",
                "NUMERIC_TEXT",
                "FLOAT",
                "DATETIME_TEXT",
                "BYTES",
                "BOOLEAN",
            ],
            Make::Kusto => [
                "long",
                "string_TEXT",
                "decimal_TEXT",
                "real_TEXT",
                "datetime_TEXT",
                "string_TEXT",
                "bool",
            ],
            Make::SqlServer => [
                "BIGINT",
                "NVARCHAR(60)",
                "DECIMAL(18,4)",
                "FLOAT",
                "DATETIME",
                "VARBINARY(MAX)",
                "BIT",
            ],
            Make::Oracle => [
                "NUMBER(19)",
                "VARCHAR2(60 CHAR)",
                "NUMBER(18,4)",
                "BINARY_DOUBLE",
                "TIMESTAMP(3)",
                "BLOB",
                "NUMBER(1)",
            ],
        };
        let columns = names
            .iter()
            .zip(types)
            .fold(columns.to_owned(), |sql, (name, ty)| {
                sql.replace(&format!("{{{name}}}"), ty)
            });
        self.sql([format!("CREATE TABLE $t ({columns})")]);
    }

    pub fn text(&self, text: &str) -> String {
        format!(
            "{}'{}'",
            if self.make == Make::SqlServer {
                "N"
            } else {
                ""
            },
            text.replace('\'', "''")
        )
    }

    pub fn timestamp(&self, text: &str) -> String {
        format!(
            "{}'{text}'",
            if self.make == Make::Oracle {
                "TIMESTAMP "
            } else {
                ""
            }
        )
    }

    /// The bytes 00 and FF.
    pub fn bytes(&self) -> &'static str {
        match self.make {
            Make::Postgresql | Make::Odbc | Make::Kerberos => "'\\x00ff'",
            Make::SqlServer => "0x00FF",
            Make::Oracle => "HEXTORAW('00FF')",
            _ => "x'00FF'",
        }
    }

    pub fn truth(&self) -> &'static str {
        if matches!(self.make, Make::SqlServer | Make::Oracle) {
            "1"
        } else {
            "TRUE"
        }
    }

    /// The first rows of `SELECT rest`.
    pub fn top(&self, rows: u32, rest: &str) -> String {
        match self.make {
            Make::SqlServer | Make::Kusto => format!("SELECT TOP {rows} {rest}"),
            Make::Firebird | Make::Oracle => format!("SELECT {rest} FETCH FIRST {rows} ROWS ONLY"),
            _ => format!("SELECT {rest} LIMIT {rows}"),
        }
    }

    /// A name that was written without quotes, as the database gives it back.
    pub fn name(&self, name: &str) -> String {
        if matches!(self.make, Make::Firebird | Make::Oracle) {
            name.to_uppercase()
        } else {
            name.to_owned()
        }
    }

    pub fn has_transactions(&self) -> bool {
        !matches!(self.make, Make::BigQuery | Make::Kusto)
    }
}
