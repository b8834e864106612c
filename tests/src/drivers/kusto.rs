//! Azure Data Explorer's REST API with its v2 frames, and the two ways to an Entra ID token.

use std::path::PathBuf;

use rusqlite::types::Value as Cell;
use serde_json::{Value as Json, json};

use super::mock::{self, Mock, Outcome, Reply, Request, Service};
use crate::databases::{Database, PASSWORD};

const FRAGMENT_ROWS: usize = 40;

struct Kusto(PathBuf);

pub(super) fn start(database: &Database) -> (Mock, Json) {
    let mock = Mock::start(Kusto(database.path()));
    let url = mock.url();
    let keys = json!({
        "database_type": "kustosql", "database_name": "plant", "kusto_endpoint": url,
        "azure_ad_authority_host": url, "azure_msi_endpoint": format!("{url}/metadata/identity/oauth2/token"),
        "azure_ad_tenant_id": "tenant", "azure_ad_client_id": "app", "azure_ad_client_secret": PASSWORD,
    });
    (mock, keys)
}

fn refusal(message: &str) -> Reply {
    let error = json!({"code": "General_BadRequest", "message": "Request is invalid and cannot be executed.", "@message": message, "@permanent": true});
    (400, json!({"error": error}))
}

/// The T-SQL of the suite, for SQLite.
fn translate(sql: &str) -> String {
    let mut sql = sql.replace("N'", "'");
    while let Some((before, rest)) = sql.split_once("CAST('") {
        let (text, after) = rest.split_once("' AS DATETIME2)").unwrap();
        sql = format!("{before}'{}'{after}", mock::stored_timestamp(text));
    }
    match sql
        .strip_prefix("SELECT TOP ")
        .and_then(|rest| rest.split_once(' '))
    {
        Some((rows, rest)) => format!("SELECT {rest} LIMIT {rows}"),
        None => sql,
    }
}

fn cell(value: &Cell, ty: &str) -> Json {
    match value {
        Cell::Null | Cell::Blob(_) => Json::Null,
        Cell::Integer(n) if ty == "bool" => json!(*n != 0),
        Cell::Integer(n) => json!(n),
        Cell::Real(x) => json!(x),
        Cell::Text(text) if ty == "datetime" => json!(text.replace(' ', "T") + "Z"),
        Cell::Text(text) => json!(text),
    }
}

fn frames(outcome: &Outcome) -> Json {
    let types = outcome.types("long", "string");
    let column = |((name, _), ty): (&(String, _), _)| json!({"ColumnName": name, "ColumnType": ty});
    let row = |row: &Vec<Cell>| {
        row.iter()
            .zip(&types)
            .map(|(value, ty)| cell(value, ty))
            .collect::<Json>()
    };
    let aside = |id, kind| {
        json!({"FrameType": "DataTable", "TableId": id, "TableKind": kind, "TableName": kind,
               "Columns": [{"ColumnName": "Key", "ColumnType": "string"}], "Rows": [["not a result"]]})
    };
    let mut frames = vec![
        json!({"FrameType": "DataSetHeader", "IsProgressive": false, "Version": "v2.0", "IsFragmented": true}),
        aside(0, "QueryProperties"),
        json!({"FrameType": "TableHeader", "TableId": 1, "TableKind": "PrimaryResult", "TableName": "PrimaryResult",
               "Columns": outcome.columns.iter().zip(&types).map(column).collect::<Json>()}),
    ];
    frames.extend(outcome.rows.chunks(FRAGMENT_ROWS).map(|rows| {
        json!({"FrameType": "TableFragment", "TableFragmentType": "DataAppend", "TableId": 1, "Rows": rows.iter().map(row).collect::<Json>()})
    }));
    frames.push(
        json!({"FrameType": "TableCompletion", "TableId": 1, "RowCount": outcome.rows.len()}),
    );
    frames.push(aside(2, "QueryCompletionInformation"));
    frames.push(json!({"FrameType": "DataSetCompletion", "HasErrors": false, "Cancelled": false}));
    frames.into()
}

impl Service for Kusto {
    fn grant(&self, request: &Request) -> Result<(), &'static str> {
        let cluster = format!("http://{}", request.headers["host"]);
        let given = |names: &[&str]| {
            names
                .iter()
                .map(|name| request.parameter(name))
                .collect::<Vec<_>>()
        };
        let sound = match &*request.path {
            "/tenant/oauth2/v2.0/token" => {
                given(&["grant_type", "client_id", "client_secret", "scope"])
                    == [
                        "client_credentials",
                        "app",
                        PASSWORD,
                        &format!("{cluster}/.default"),
                    ]
            }
            "/metadata/identity/oauth2/token" => {
                request
                    .headers
                    .get("metadata")
                    .is_some_and(|value| value == "true")
                    && given(&["api-version", "resource"]) == ["2018-02-01", &cluster]
                    && ["", "assigned"].contains(&request.parameter("client_id"))
            }
            _ => false,
        };
        sound
            .then_some(())
            .ok_or("AADSTS7000215: Invalid client or secret provided.")
    }

    fn answer(&mut self, request: &Request) -> Reply {
        let (text, options) = (
            request.body["csl"].as_str().unwrap(),
            &request.body["properties"]["Options"],
        );
        if request.body["db"] != "plant" {
            return refusal("Entity of kind 'Database' was not found.");
        }
        if (&*request.path, text) == ("/v1/rest/mgmt", ".show tables") {
            let rows: Json = mock::table_names(&self.0)
                .iter()
                .map(|name| json!([name, "plant", null, null]))
                .collect();
            return (
                200,
                json!({"Tables": [{"TableName": "Table_0", "Rows": rows}]}),
            );
        }
        if request.path != "/v2/rest/query"
            || options["query_language"] != "sql"
            || !text.starts_with("SELECT")
        {
            return refusal("Syntax error: SYN0002: only SELECT statements are supported.");
        }
        match mock::run(&self.0, &translate(text), &[], false) {
            Err(error) if error.to_string().contains("no such table") => refusal(&format!(
                "Semantic error: SEM0100: 'table' operator: Failed to resolve table expression ({error})"
            )),
            Err(error) => refusal(&format!("Semantic error: {error}")),
            Ok(mut outcome) => {
                outcome.rows.truncate(
                    options["query_take_max_records"]
                        .as_u64()
                        .map_or(usize::MAX, |most| most as usize),
                );
                (200, frames(&outcome))
            }
        }
    }
}
