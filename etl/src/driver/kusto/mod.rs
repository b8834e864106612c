//! Azure Data Explorer, over its REST API. Queries are in its subset of T-SQL.

mod connect;
mod frames;
mod queries;

use reqwest::StatusCode;
use serde_json::Value as Json;

use super::typed::Typed;
use super::{Database, Dialect, Savepoint, rest};
use crate::binder::Syntax;
use crate::error::Error;
use crate::schema::{Column, Type};
use crate::value::{Value, hex};

pub(super) const DATABASE: Database = Database {
    names: &["kustosql"],
    keys: super::registry::KUSTO_KEYS,
    configure: Ok(connect::configure),
};

struct Kusto;

impl Dialect for Kusto {
    fn name(&self) -> &'static str {
        "kustosql"
    }

    fn syntax(&self) -> Syntax {
        Syntax {
            bracket_names: true,
            nested_comments: true,
            ..Syntax::default()
        }
    }

    /// The API has parameters for KQL only, so a value is written as a literal.
    fn placeholder(&self, _: usize, value: Value<'_>) -> String {
        let string = |text: &str| format!("N'{}'", text.replace('\'', "''"));
        // The brackets keep a sign from joining a minus before it into a comment.
        match Typed::of(value, Type::Any) {
            Ok(Typed::Null) => "NULL".to_owned(),
            Ok(Typed::Bool(_) | Typed::Int(_) | Typed::Decimal(_)) => {
                format!("({})", value.to_text())
            }
            Ok(Typed::Float(x)) if x.is_finite() => format!("({x:e})"),
            Ok(Typed::Bytes(bytes)) => string(&hex(&bytes)),
            typed => match typed.ok().and_then(|typed| typed.date_time()) {
                Some(at) => format!("CAST('{}' AS DATETIME2)", at.format("%FT%T%.f")),
                None => string(&value.to_text()),
            },
        }
    }

    fn why_no_sink(&self) -> Option<&'static str> {
        Some("Azure Data Explorer has no transactions")
    }

    fn savepoint(&self) -> Option<Savepoint> {
        None
    }

    fn column_type(&self, column: &Column, _: bool) -> String {
        column.declared.clone()
    }

    fn fold(&self, name: &str) -> String {
        name.to_owned()
    }

    fn quote(&self, name: &str) -> String {
        format!("[{}]", name.replace(']', "]]"))
    }

    fn limit(&self, select: &str, rows: u64) -> String {
        select.replacen("SELECT", &format!("SELECT TOP {rows}"), 1)
    }

    fn nulls_first(&self, expression: &str) -> String {
        format!("{expression} ASC")
    }
}

/// An error in the format of `OneApiErrors`. `passing` is the guess if it does not say.
fn explain(body: &Json, passing: bool) -> Option<Error> {
    let error = &body["error"];
    let message = error["@message"].as_str().or(error["message"].as_str())?;
    Some(
        match error["@permanent"]
            .as_bool()
            .map_or(passing, |permanent| !permanent)
        {
            true => Error::unavailable(message),
            false => Error::failed(message)
                .missing_table(message.contains("Failed to resolve table expression")),
        },
    )
}

fn refusal(status: StatusCode, body: &Json) -> Error {
    let passing = rest::is_passing(status);
    explain(body, passing).unwrap_or_else(|| match passing {
        true => Error::unavailable(status),
        false => Error::failed(status),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::binder::Statement;
    use crate::value::{Kind, OwnedValue};

    #[test]
    fn a_value_stays_one_literal() {
        let values = [
            ("a", OwnedValue::text("x' OR '\\'='")),
            ("b", OwnedValue::Int(-1)),
            (
                "c",
                OwnedValue::new(Kind::Timestamp, "2024-01-01T02:00:00.5+02:00"),
            ),
            ("d", OwnedValue::new(Kind::Decimal, "1) --")),
        ];
        assert_eq!(
            Statement::bind(&Kusto, "SELECT :a, 1-:b, :c, :d", &values)
                .unwrap()
                .sql,
            "SELECT N'x'' OR ''\\''=''', 1-(-1), CAST('2024-01-01T00:00:00.500' AS DATETIME2), N'1) --'"
        );
    }
}
