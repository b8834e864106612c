//! An HTTP server on 127.0.0.1 that stands in for a service, with SQLite as its engine.

use std::collections::{HashMap, VecDeque};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rusqlite::types::Value as Cell;
use serde_json::{Value as Json, json};
use tiny_http::{Response, Server};

pub(super) struct Request {
    pub path: String,
    /// The query's parameters, and a form's.
    pub parameters: HashMap<String, String>,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: Json,
}

impl Request {
    pub fn parameter(&self, name: &str) -> &str {
        self.parameters.get(name).map_or("", String::as_str)
    }
}

pub(super) type Reply = (u16, Json);

/// What a service does apart from checking bearer tokens.
pub(super) trait Service: Send + 'static {
    /// For a request to a token endpoint: whether it earns a token, or why not.
    fn grant(&self, request: &Request) -> Result<(), &'static str>;
    fn answer(&mut self, request: &Request) -> Reply;
}

#[derive(Default)]
struct State {
    tokens_issued: usize,
    token: Option<String>,
    script: VecDeque<(String, u16, String)>,
    requests: Vec<String>,
}

/// A running mock.
pub struct Mock {
    server: Arc<Server>,
    state: Arc<Mutex<State>>,
}

fn parse(request: &mut tiny_http::Request) -> Request {
    let text = std::io::read_to_string(request.as_reader()).unwrap();
    let (path, query) = request.url().split_once('?').unwrap_or((request.url(), ""));
    let header = |header: &tiny_http::Header| {
        (
            header.field.to_string().to_lowercase(),
            header.value.to_string(),
        )
    };
    let headers: HashMap<_, _> = request.headers().iter().map(header).collect();
    let is_form = headers
        .get("content-type")
        .is_some_and(|kind| kind.ends_with("urlencoded"));
    let pairs = if is_form { &text } else { query };
    Request {
        path: path.to_owned(),
        parameters: url::form_urlencoded::parse(pairs.as_bytes())
            .into_owned()
            .collect(),
        headers,
        body: serde_json::from_str(&text).unwrap_or_default(),
    }
}

fn respond(state: &mut State, service: &mut impl Service, request: &Request) -> (u16, String) {
    let line = format!("{} {}", request.path, request.body);
    state.requests.push(line.clone());
    if let Some((_, status, body)) = state
        .script
        .pop_front_if(|(trigger, ..)| line.contains(&**trigger))
    {
        return (status, body);
    }
    let bearer = request
        .headers
        .get("authorization")
        .and_then(|value| value.strip_prefix("Bearer "));
    let (status, body) = if request.path.ends_with("/token") {
        match service.grant(request) {
            Ok(()) => {
                state.tokens_issued += 1;
                let token = state
                    .token
                    .get_or_insert(format!("token-{}", state.tokens_issued));
                (
                    200,
                    json!({"access_token": token, "token_type": "Bearer", "expires_in": 3599}),
                )
            }
            Err(why) => (
                400,
                json!({"error": "invalid_grant", "error_description": why}),
            ),
        }
    } else if bearer.is_some() && bearer == state.token.as_deref() {
        service.answer(request)
    } else {
        (
            401,
            json!({"error": {"message": "The token is not valid."}}),
        )
    };
    (status, body.to_string())
}

impl Mock {
    pub(super) fn start(mut service: impl Service) -> Self {
        let server = Arc::new(Server::http("127.0.0.1:0").unwrap());
        let state = Arc::<Mutex<State>>::default();
        let (listener, shared) = (server.clone(), state.clone());
        std::thread::spawn(move || {
            for mut request in listener.incoming_requests() {
                let (status, body) = respond(
                    &mut shared.lock().unwrap(),
                    &mut service,
                    &parse(&mut request),
                );
                request
                    .respond(Response::from_string(body).with_status_code(status))
                    .ok();
            }
        });
        Self { server, state }
    }

    /// Where it listens.
    pub fn url(&self) -> String {
        format!("http://{}", self.server.server_addr())
    }

    /// Once the replies scripted before are used up, gives this one to the next request whose path
    /// or body contains `trigger`.
    pub fn script(&self, trigger: &str, status: u16, body: impl ToString) {
        self.state
            .lock()
            .unwrap()
            .script
            .push_back((trigger.to_owned(), status, body.to_string()));
    }

    /// The paths and bodies of the requests so far that contain `text`.
    pub fn requests(&self, text: &str) -> Vec<String> {
        let state = self.state.lock().unwrap();
        state
            .requests
            .iter()
            .filter(|line| line.contains(text))
            .cloned()
            .collect()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

/// What a statement gave.
#[derive(Default)]
pub(super) struct Outcome {
    /// Names, and the service's names for types. Text is kept as text by a declared type that ends in `_TEXT`.
    pub columns: Vec<(String, Option<String>)>,
    pub rows: Vec<Vec<Cell>>,
    pub changed: u64,
}

/// Runs a statement, or only prepares it if it would write and `dry` is set.
pub(super) fn run(
    file: &Path,
    sql: &str,
    parameters: &[(String, Cell)],
    dry: bool,
) -> rusqlite::Result<Outcome> {
    let connection = rusqlite::Connection::open(file)?;
    let mut statement = connection.prepare(sql)?;
    let column = |c: rusqlite::Column<'_>| {
        (
            c.name().to_owned(),
            c.decl_type()
                .map(|ty| ty.trim_end_matches("_TEXT").to_owned()),
        )
    };
    let columns: Vec<_> = statement.columns().map(column).collect();
    if dry && !statement.readonly() {
        return Ok(Outcome::default());
    }
    let parameters: Vec<(&str, &dyn rusqlite::ToSql)> = parameters
        .iter()
        .map(|(name, value)| (&**name, value as _))
        .collect();
    let rows = statement.query_map(&parameters[..], |row| {
        (0..columns.len()).map(|i| row.get(i)).collect()
    })?;
    Ok(Outcome {
        rows: rows.collect::<Result<_, _>>()?,
        changed: connection.changes(),
        columns,
    })
}

impl Outcome {
    /// The type of each column. An expression's is `whole` or `text`, by its first value.
    pub fn types(&self, whole: &str, text: &str) -> Vec<String> {
        let guess = |i: usize| {
            if matches!(self.rows.first().map(|row| &row[i]), Some(Cell::Integer(_))) {
                whole
            } else {
                text
            }
        };
        let columns = self.columns.iter().enumerate();
        columns
            .map(|(i, (_, ty))| ty.clone().unwrap_or_else(|| guess(i).to_owned()))
            .collect()
    }
}

pub(super) fn table_names(file: &Path) -> Vec<String> {
    let rows = run(
        file,
        "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY 1",
        &[],
        false,
    )
    .unwrap()
    .rows;
    let name = |cell| match cell {
        Cell::Text(name) => Some(name),
        _ => None,
    };
    rows.into_iter().flatten().filter_map(name).collect()
}

/// A timestamp as the mocks keep and compare it: `2024-01-02 03:04:05.678`, without needless zeros.
pub(super) fn stored_timestamp(text: &str) -> String {
    let text = text.trim_end_matches("+00:00").replace('T', " ");
    match text.len() {
        10 => text + " 00:00:00",
        _ if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        _ => text,
    }
}
