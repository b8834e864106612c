//! What the fuzz targets ask of the binlog's parsers.

use mysql::Value;

use super::bytes::{ParseBuf, take_prefixed};
use super::definition::Definition;
use super::gtids::Gtids;
use super::position::Position;
use super::rows::{Cell, Format, RowsEvent, TableMap, code};
use super::statement::effect;
use super::values::Spelling;

const TABLE_MAP: u8 = 19;
/// A `column_type` for each way of spelling a value.
const DECLARED: &str = "tinyint,smallint,mediumint,int,int unsigned,bigint,float,double,decimal,\
    decimal zerofill,bit,year,date,time,datetime,timestamp,enum('a'),set('a'),char,binary,uuid,\
    inet6,varchar,vector,text,point";

/// Events, each as its type, two bytes of length, and its data. Rows must be whole, and each value
/// must be one that its column can hold, or else be refused.
pub fn rows(input: &[u8]) {
    let (mut input, mut formats) = (ParseBuf(input), Vec::new());
    while let Some((kind, data)) = input.checked_eat_u8().zip(take_prefixed(&mut input, 2)) {
        if kind == TABLE_MAP {
            let map = TableMap::read(data).and_then(|mut map| map.formats());
            formats = map.unwrap_or_default();
        }
        let images = RowsEvent::read(kind, data).and_then(|event| event.images(formats.len()));
        let Some(cells) = images.as_ref().and_then(|images| images.cells(&formats)) else {
            continue;
        };
        assert_eq!(cells.len() % formats.len(), 0);
        for (cell, format) in cells.iter().zip(formats.iter().cycle()) {
            if let Cell::Bytes(bytes) = cell {
                value(*format, bytes);
            }
        }
    }
}

fn value(format: Format, bytes: &[u8]) {
    if format.code == code::JSON {
        return json(bytes);
    }
    for declared in DECLARED.split(',') {
        let ty = declared.split([' ', '(']).next().unwrap_or_default();
        let (spelling, codes) = Spelling::of(ty, declared, "latin1");
        if !codes.contains(&format.code) {
            continue;
        }
        match spelling.decode(format, bytes, &mut Vec::new()) {
            Some(Value::Date(.., micros) | Value::Time(.., micros)) => assert!(micros < 1_000_000),
            Some(Value::Bytes(text)) if format.code == code::DECIMAL => {
                let text = String::from_utf8(text).unwrap();
                let fraction = text.split_once('.').map_or("", |(_, fraction)| fraction);
                assert_eq!(fraction.len(), format.detail.1, "{text}");
            }
            _ => {}
        }
    }
}

/// Binary JSON must be refused, or be spelled as valid JSON of a size that its own explains.
pub fn json(input: &[u8]) {
    let mut questions = Vec::new();
    let Some(Value::Bytes(mut text)) = super::json::decode(input, &mut questions) else {
        return;
    };
    assert!(text.len() <= 16 * input.len().max(1));
    for question in questions.iter().rev() {
        let number = question.expression.split(['(', ' ']).nth(1).unwrap();
        text.splice(question.at..question.at, number.bytes());
    }
    let parsed = serde_json::from_slice::<serde::de::IgnoredAny>(&text);
    assert!(parsed.is_ok(), "{}", String::from_utf8_lossy(&text));
}

/// The input as a logged statement, a table's definition, a column's type, GTIDs and a position.
/// Comments must not change what a statement does, and the last two must be stored without change.
pub fn text(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if !["BEGIN", "COMMIT"].contains(&&*text) {
        assert_eq!(effect(&text, "d"), effect(&format!("/* a */ {text}"), "d"));
    }
    Definition::default().read(&text, "d", true);
    Spelling::of("enum", &text, "utf8mb4");
    for is_mariadb in [false, true] {
        if let Some(gtids) = Gtids::parse(&text, is_mariadb) {
            assert!(Gtids::parse(&gtids.to_string(), is_mariadb) == Some(gtids));
        }
        if let Some(position) = Position::parse(&text, is_mariadb) {
            let again = Position::parse(&position.to_string(), is_mariadb).unwrap();
            assert!((again.place, again.gtids) == (position.place, position.gtids));
        }
    }
}
