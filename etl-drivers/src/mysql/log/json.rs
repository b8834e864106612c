//! Spells MySQL's binary JSON as the server does.

use std::io::{self, Write};

use mysql::binlog::jsonb::{Array, ComplexValue, Object, StorageFormat, Value};
use mysql::consts::ColumnType;

use super::bytes::ParseBuf;
use super::values::{self, Question};

/// The server's own limit.
const MAX_DEPTH: usize = 100;
/// No byte takes more to spell than a control character's six.
const MAX_GROWTH: usize = 8;

/// `None` if there is any doubt. Parts that the server has to spell are added to `questions`.
pub(super) fn decode(bytes: &[u8], questions: &mut Vec<Question>) -> Option<mysql::Value> {
    let mut writer = Writer {
        text: Vec::new(),
        questions,
        depth: 0,
        max_bytes: MAX_GROWTH * bytes.len().max(1),
    };
    let value = match bytes {
        [] => Value::Null,
        bytes => ParseBuf(bytes).parse(()).ok()?,
    };
    writer.value(&value).ok()?;
    Some(writer.text.into())
}

struct Writer<'a> {
    text: Vec<u8>,
    questions: &'a mut Vec<Question>,
    depth: usize,
    max_bytes: usize,
}

impl Writer<'_> {
    /// The offsets in a damaged document can lead in a circle, or to one value many times.
    fn value(&mut self, value: &Value<'_>) -> io::Result<()> {
        if self.depth > MAX_DEPTH {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.depth += 1;
        self.spell(value)?;
        self.depth -= 1;
        match self.text.len() <= self.max_bytes {
            true => Ok(()),
            false => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    fn spell(&mut self, value: &Value<'_>) -> io::Result<()> {
        match value {
            Value::Null => write!(self.text, "null"),
            Value::Bool(value) => write!(self.text, "{value}"),
            Value::I16(n) => write!(self.text, "{n}"),
            Value::U16(n) => write!(self.text, "{n}"),
            Value::I32(n) => write!(self.text, "{n}"),
            Value::U32(n) => write!(self.text, "{n}"),
            Value::I64(n) => write!(self.text, "{n}"),
            Value::U64(n) => write!(self.text, "{n}"),
            Value::F64(x) => self.double(*x),
            Value::String(text) => self.string(text.str_raw()),
            Value::SmallArray(array) => self.array(array),
            Value::LargeArray(array) => self.array(array),
            Value::SmallObject(object) => self.object(object),
            Value::LargeObject(object) => self.object(object),
            Value::Opaque(own) => {
                let text = opaque(own.value_type(), own.data_raw());
                (self.text).write_all(text.ok_or(io::ErrorKind::Unsupported)?.as_bytes())
            }
        }
    }

    /// A short number has only one spelling. For others, the server chooses the last digit and
    /// whether there is an exponent.
    fn double(&mut self, x: f64) -> io::Result<()> {
        if !x.is_finite() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let plain = format!("{x:?}");
        if plain.len() <= 15 && !plain.contains('e') {
            return self.text.write_all(plain.as_bytes());
        }
        self.questions.push(Question {
            at: self.text.len(),
            expression: format!("CAST({x:e} AS JSON)"),
        });
        Ok(())
    }

    fn string(&mut self, bytes: &[u8]) -> io::Result<()> {
        let text = str::from_utf8(bytes).map_err(io::Error::other)?;
        Ok(serde_json::to_writer(&mut self.text, text)?)
    }

    fn array<T: StorageFormat>(&mut self, array: &ComplexValue<'_, T, Array>) -> io::Result<()> {
        self.text.push(b'[');
        for (index, element) in array.iter().enumerate() {
            self.text.extend(if index > 0 { ", " } else { "" }.bytes());
            self.value(&element?)?;
        }
        self.text.write_all(b"]")
    }

    fn object<T: StorageFormat>(&mut self, object: &ComplexValue<'_, T, Object>) -> io::Result<()> {
        self.text.push(b'{');
        for (index, member) in object.iter().enumerate() {
            let (key, value) = member?;
            self.text.extend(if index > 0 { ", " } else { "" }.bytes());
            self.string(key.value_raw())?;
            self.text.extend(b": ");
            self.value(&value)?;
        }
        self.text.write_all(b"}")
    }
}

/// A value of one of SQL's own types.
fn opaque(ty: ColumnType, data: &[u8]) -> Option<String> {
    use ColumnType::*;
    if let (MYSQL_TYPE_NEWDECIMAL, [precision, scale, digits @ ..]) = (ty, data) {
        return values::decimal(digits, ((*precision).into(), (*scale).into()), false);
    }
    let packed = i64::from_le_bytes(data.try_into().ok()?);
    let (bits, micros) = (
        packed.unsigned_abs() >> 24,
        packed.unsigned_abs() & 0xff_ffff,
    );
    let time = |(hours, minutes, seconds): (u32, u8, u8)| {
        format!("{hours:02}:{minutes:02}:{seconds:02}.{micros:06}")
    };
    let mysql::Value::Date(year, month, day, hour, minute, second, _) = values::datetime(bits, 0)
    else {
        return None;
    };
    let date = format!("{year:04}-{month:02}-{day:02}");
    let text = match ty {
        MYSQL_TYPE_DATE => date,
        MYSQL_TYPE_TIME if packed < 0 => format!("-{}", time(values::clock(bits))),
        MYSQL_TYPE_TIME => time(values::clock(bits)),
        MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP => {
            format!("{date} {}", time((hour.into(), minute, second)))
        }
        _ => return None,
    };
    Some(format!("\"{text}\""))
}
