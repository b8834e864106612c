//! `{{ message.a.b }}`: the path to a value in a message, a batch's item or the globals.

use std::collections::BTreeMap;
use std::fmt;

use pagewake_etl_core::data::{Batch, Digits, Kind, OwnedValue, Value, json};
use pagewake_etl_core::error::{Error, Result};
use pagewake_etl_core::schema;
use serde_json::value::RawValue;

use crate::shape::Shape;

/// A 64-bit float gives back any decimal of this many digits.
const EXACT_DIGITS: usize = 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Root {
    Message,
    Item,
    Global,
}

const ROOTS: [(&str, Root); 3] = [
    ("message", Root::Message),
    ("item", Root::Item),
    ("global", Root::Global),
];

#[derive(Clone)]
pub(crate) struct Reference {
    pub root: Root,
    /// Keys of objects, and indexes in arrays.
    pub path: Vec<String>,
    written: String,
}

/// What a step runs on.
#[derive(Clone, Copy)]
pub(crate) enum Message<'a> {
    /// Valid JSON.
    Json(&'a str),
    /// A row of a pipe, whose values keep their types.
    Row(&'a Shape, &'a Batch, usize),
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{{ {} }}}}", self.written)
    }
}

impl Reference {
    /// Whether a reference starts `text`, and not, say, the array `{{1,2}}`.
    pub(super) fn starts(text: &str) -> bool {
        let inner = text.strip_prefix("{{").unwrap_or_default().trim_start();
        let mut rests = ROOTS.iter().flat_map(|(name, _)| inner.strip_prefix(name));
        rests.any(|rest| rest.starts_with(['.', '[', ' ', '}']))
    }

    /// Reads the reference that starts `text`, and returns what follows it.
    pub(super) fn parse(text: &str) -> Result<(Self, &str)> {
        let (inner, after) = text
            .strip_prefix("{{")
            .and_then(|rest| rest.split_once("}}"))
            .ok_or_else(|| {
                Error::config("a reference starts with {{ and ends with }}")
                    .hint("write it as {{ message.name }}")
            })?;
        let written = inner.trim();
        let (name, mut rest) = written.split_at(written.find(['.', '[']).unwrap_or(written.len()));
        let Some(&(_, root)) = ROOTS.iter().find(|(known, _)| *known == name) else {
            let error = Error::config(format!(
                "{{{{ {written} }}}} does not start with message, item or global"
            ));
            return Err(error.suggest(name, ROOTS.map(|(name, _)| name)));
        };
        rest = rest
            .strip_prefix(".$")
            .filter(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            .unwrap_or(rest);
        let mut path = Vec::new();
        while !rest.is_empty() {
            let (step, after) = next_step(rest).ok_or_else(|| {
                Error::config(format!("{{{{ {written} }}}} is not a path"))
                    .hint("its steps are .name, [0] or [\"any name\"]")
            })?;
            path.push(step.to_owned());
            rest = after;
        }
        let written = written.to_owned();
        let reference = Self {
            root,
            path,
            written,
        };
        Ok((reference, after))
    }

    pub fn parse_whole(text: &str) -> Result<Self> {
        match Self::parse(text.trim())? {
            (reference, "") => Ok(reference),
            _ => Err(Error::config(
                "this has to be one reference and nothing else",
            )),
        }
    }

    /// The value that it leads to from `root`.
    pub(super) fn resolve(&self, root: Message<'_>) -> Result<OwnedValue> {
        let found = match root {
            Message::Json(json) => descend(json, &self.path),
            Message::Row(shape, batch, row) => in_row(shape, batch, row, &self.path),
        };
        found.map_err(|error| error.within(format!("{self} leads nowhere")))
    }

    /// The position of the column that it starts with, unless it is the whole row.
    pub(super) fn column(&self, shape: &Shape) -> Result<Option<usize>> {
        let first = self
            .path
            .first()
            .filter(|_| document(shape, &self.path).is_none());
        first.map(|name| column(shape, name)).transpose()
    }
}

fn next_step(text: &str) -> Option<(&str, &str)> {
    let step = match text.split_at_checked(1)? {
        (".", rest) => rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len())),
        ("[", rest) => match rest.split_at_checked(1)? {
            ("\"", name) => return name.split_once("\"]"),
            ("'", name) => return name.split_once("']"),
            _ => rest
                .split_once(']')
                .filter(|(index, _)| index.parse::<usize>().is_ok())?,
        },
        _ => return None,
    };
    Some(step).filter(|(name, _)| !name.is_empty())
}

fn column(shape: &Shape, name: &str) -> Result<usize> {
    let pos = schema::require(&shape.columns, name, "the source")?;
    if shape.kept.contains(&pos) || (shape.key.contains(&pos) && !shape.key_withheld) {
        Ok(pos)
    } else {
        Err(Error::config(format!(
            "the source leaves out the column {name:?}"
        )))
    }
}

/// The position of the shape's document, if `path` leads into that.
fn document(shape: &Shape, path: &[String]) -> Option<usize> {
    let is_named = |column: &schema::Column| path.first() == Some(&column.name);
    shape
        .document
        .filter(|_| !shape.columns.iter().any(is_named))
}

fn in_row(shape: &Shape, batch: &Batch, row: usize, path: &[String]) -> Result<OwnedValue> {
    if let Some(pos) = document(shape, path) {
        let json = match batch.get(row, pos) {
            Value::Bytes(_, bytes) => serde_json::from_slice::<&RawValue>(bytes).ok(),
            _ => None,
        };
        let json = json.ok_or_else(|| Error::failed("the message is not JSON"))?;
        return descend(json.get(), path);
    }
    let Some((name, deeper)) = path.split_first() else {
        let cell = |&pos: &usize| (shape.name(pos).as_str(), batch.get(row, pos));
        let cells = shape.kept.iter().map(cell);
        let object =
            json::object(cells.filter(|(_, value)| shape.preserve_nulls || !value.is_null()))?;
        return Ok(OwnedValue::new(Kind::Json, object));
    };
    let value = batch.get(row, column(shape, name)?);
    if deeper.is_empty() {
        return Ok(value.to_owned());
    }
    let text = value.to_text();
    let document: &RawValue = serde_json::from_str(&text)
        .map_err(|_| Error::failed(format!("the column {name:?} holds no JSON")))?;
    descend(document.get(), deeper)
}

/// The items of a JSON array, each as it was written.
pub(super) fn items(json: &str) -> Option<Vec<&str>> {
    let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
    Some(items.into_iter().map(RawValue::get).collect())
}

fn descend(mut json: &str, path: &[String]) -> Result<OwnedValue> {
    for step in path {
        json = if json.starts_with('{') {
            let object: BTreeMap<String, &RawValue> =
                serde_json::from_str(json).map_err(Error::failed)?;
            let keys = object.keys().map(String::as_str);
            let found = schema::find_name(keys.clone(), step).and_then(|i| object.values().nth(i));
            let missing = || Error::failed(format!("there is no key {step:?}"));
            found
                .ok_or_else(|| schema::explain_name(missing(), keys, step))?
                .get()
        } else if let Some(items) = items(json) {
            let item = step.parse().ok().and_then(|index: usize| items.get(index));
            item.ok_or_else(|| {
                Error::failed(format!("an array of {} has no item {step:?}", items.len()))
            })?
        } else {
            return Err(Error::failed(format!(
                "what should hold {step:?} is {}",
                describe(scalar(json)?.borrow())
            )));
        };
    }
    scalar(json)
}

/// A JSON value to bind, with every digit of a number kept.
fn scalar(json: &str) -> Result<OwnedValue> {
    Ok(match json.as_bytes().first() {
        Some(b'n') => OwnedValue::Null,
        Some(b't') => OwnedValue::Bool(true),
        Some(b'f') => OwnedValue::Bool(false),
        Some(b'"') => {
            OwnedValue::text(serde_json::from_str::<String>(json).map_err(Error::failed)?)
        }
        Some(b'{' | b'[') => OwnedValue::new(Kind::Json, json),
        _ => number(json).ok_or_else(|| Error::failed("the number is out of range"))?,
    })
}

pub(super) fn number(text: &str) -> Option<OwnedValue> {
    let float = text.parse::<f64>().ok().filter(|x| x.is_finite());
    // A long fraction that is exactly how a float prints was most likely a float.
    let is_float = Digits::parse(text.as_bytes()).is_none_or(|digits| {
        !digits.fraction.is_empty()
            && digits.whole.len() + digits.fraction.len() > EXACT_DIGITS
            && float.is_some_and(|x| x.to_string() == text)
    });
    if is_float {
        float.map(OwnedValue::Float)
    } else {
        OwnedValue::number(text)
    }
}

/// What sort of value it is, without its content.
pub(super) fn describe(value: Value<'_>) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Int(_) | Value::Float(_) | Value::Bytes(Kind::Decimal, _) => "a number",
        Value::Bytes(Kind::Json, [b'[', ..]) => "an array",
        Value::Bytes(Kind::Json, _) => "an object",
        Value::Bytes(Kind::Blob, _) => "binary",
        Value::Bytes(Kind::Text | Kind::Timestamp, _) => "text",
    }
}
