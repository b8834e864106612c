//! Turns the bytes of a logged column into the value that a query would give.

use std::fmt::Write;

use chrono::{DateTime, Datelike, Timelike};
use mysql::Value;

use super::bytes::{big_endian, hex, inflate, little_endian, uuid};
use super::rows::{Format, code, packed_size};

/// Text that only the server can spell, and the place in a value at which it belongs.
pub(super) struct Question {
    pub at: usize,
    pub expression: String,
}

/// What the catalog adds to a column's [`Format`].
pub(super) enum Spelling {
    Signed,
    Unsigned,
    Float,
    Year,
    Temporal,
    Bit,
    Decimal {
        zerofill: bool,
    },
    /// Binary data or UTF-8.
    Verbatim,
    /// The log leaves out the zeros at the end of these three.
    Binary,
    Uuid,
    Cast(&'static str),
    Charset(String),
    /// A label is `None` if the catalog does not show it exactly.
    Enum(Vec<Option<String>>),
    Set(Vec<Option<String>>),
    Json,
    Unknown,
}

/// The labels of `enum('a','b')`. The catalog shows a `?` for a character outside `utf8mb3`.
fn labels(declared: &str, charset: &str) -> Option<Vec<Option<String>>> {
    let is_wide = ["utf8mb4", "utf16", "utf16le", "utf32", "gb18030"].contains(&charset);
    let is_binary = ["", "binary"].contains(&charset);
    let mut rest = declared.split_once('(')?.1.chars().peekable();
    let mut labels = Vec::new();
    loop {
        rest.next_if_eq(&'\'')?;
        let mut label = String::new();
        loop {
            label.push(match rest.next()? {
                '\'' if rest.next_if_eq(&'\'').is_none() => break,
                '\\' => match rest.next()? {
                    '0' => '\0',
                    'n' => '\n',
                    'r' => '\r',
                    other => other,
                },
                other => other,
            });
        }
        let is_doubtful =
            ((is_wide || is_binary) && label.contains('?')) || (is_binary && !label.is_ascii());
        labels.push((!is_doubtful).then_some(label));
        if rest.next()? == ')' {
            return Some(labels);
        }
    }
}

impl Spelling {
    /// From a column's `data_type`, `column_type` and character set. It comes with the codes that
    /// such a column can have in a table map.
    pub fn of(ty: &str, declared: &str, charset: &str) -> (Self, &'static [u8]) {
        use code::*;
        let integer = match declared.contains("unsigned") {
            true => Self::Unsigned,
            false => Self::Signed,
        };
        let text = match charset {
            "" | "binary" | "utf8" | "utf8mb3" | "utf8mb4" => Self::Verbatim,
            other => Self::Charset(other.to_owned()),
        };
        let labelled = |make: fn(_) -> Self| labels(declared, charset).map_or(Self::Unknown, make);
        let zerofill = declared.contains("zerofill");
        match ty {
            "tinyint" => (integer, &[TINY]),
            "smallint" => (integer, &[SHORT]),
            "mediumint" => (integer, &[INT24]),
            "int" => (integer, &[LONG]),
            "bigint" => (integer, &[LONGLONG]),
            "float" => (Self::Float, &[FLOAT]),
            "double" => (Self::Float, &[DOUBLE]),
            "decimal" => (Self::Decimal { zerofill }, &[DECIMAL]),
            "bit" => (Self::Bit, &[BIT]),
            "year" if declared == "year(2)" => (Self::Unknown, &[YEAR]),
            "year" => (Self::Year, &[YEAR]),
            "date" => (Self::Temporal, &[DATE]),
            "time" => (Self::Temporal, &[TIME]),
            "datetime" => (Self::Temporal, &[DATETIME]),
            "timestamp" => (Self::Temporal, &[TIMESTAMP]),
            "enum" => (labelled(Self::Enum), &[ENUM]),
            "set" => (labelled(Self::Set), &[SET]),
            "json" => (Self::Json, &[JSON]),
            "char" => (text, &[STRING]),
            "binary" => (Self::Binary, &[STRING]),
            "uuid" => (Self::Uuid, &[STRING]),
            "inet4" => (Self::Cast("INET4"), &[STRING]),
            "inet6" => (Self::Cast("INET6"), &[STRING]),
            "varchar" | "varbinary" => (text, &[VARCHAR, VARCHAR_COMPRESSED]),
            "vector" => (text, &[VECTOR, VARCHAR]),
            _ if ty.ends_with("text") || ty.ends_with("blob") => (text, &[BLOB, BLOB_COMPRESSED]),
            _ => (Self::Verbatim, &[GEOMETRY]),
        }
    }

    /// `None` if there is any doubt. Parts that the server has to spell are added to `questions`.
    /// JSON has a decoder of its own.
    pub fn decode(
        &self,
        format: Format,
        bytes: &[u8],
        questions: &mut Vec<Question>,
    ) -> Option<Value> {
        let expanded;
        let bytes = match format.code {
            code::BLOB_COMPRESSED | code::VARCHAR_COMPRESSED => {
                expanded = inflate(bytes)?;
                &expanded
            }
            _ => bytes,
        };
        let padded = || [bytes, &vec![0; format.detail.0.saturating_sub(bytes.len())]].concat();
        let mut ask = |expression| {
            questions.push(Question { at: 0, expression });
            Value::Bytes(Vec::new())
        };
        Some(match self {
            Self::Signed => {
                let unused = 64 - 8 * bytes.len();
                Value::Int((little_endian(bytes) << unused).cast_signed() >> unused)
            }
            Self::Unsigned => Value::UInt(little_endian(bytes)),
            Self::Float => match bytes.try_into() {
                Ok(bytes) => Value::Float(f32::from_le_bytes(bytes)),
                Err(_) => Value::Double(f64::from_le_bytes(bytes.try_into().ok()?)),
            },
            Self::Year => match little_endian(bytes) {
                0 => Value::UInt(0),
                year => Value::UInt(1900 + year),
            },
            Self::Temporal => temporal(format.code, bytes)?,
            Self::Bit => Value::UInt(big_endian(bytes)),
            Self::Decimal { zerofill } => decimal(bytes, format.detail, *zerofill)?.into(),
            Self::Verbatim => bytes.into(),
            Self::Binary => padded().into(),
            Self::Uuid => uuid(&padded().try_into().ok()?).into(),
            Self::Cast(ty) => ask(format!("CAST(x'{}' AS {ty})", hex(&padded()))),
            Self::Charset(name) if ["latin1", "ascii"].contains(&&**name) && bytes.is_ascii() => {
                bytes.into()
            }
            Self::Charset(name) => ask(format!("CONVERT(x'{}' USING {name})", hex(bytes))),
            Self::Enum(labels) => match little_endian(bytes).checked_sub(1) {
                Some(index) => labels.get(index as usize)?.as_ref()?.into(),
                None => "".into(),
            },
            Self::Set(labels) => {
                let members = (0..64).filter(|bit| little_endian(bytes) >> bit & 1 == 1);
                // The makes differ in whether an empty label gets a comma.
                let label = |bit: usize| labels.get(bit)?.as_deref().filter(|own| !own.is_empty());
                Option::<Vec<_>>::from_iter(members.map(label))?
                    .join(",")
                    .into()
            }
            Self::Json | Self::Unknown => return None,
        })
    }
}

/// Digits are packed in groups of nine, outwards from the point. A negative number is inverted.
pub(super) fn decimal(
    bytes: &[u8],
    (precision, scale): (usize, usize),
    zerofill: bool,
) -> Option<String> {
    let is_negative = bytes.first()? & 0x80 == 0;
    let mask = if is_negative { 0xff } else { 0 };
    let mut bytes = Vec::from_iter(bytes.iter().map(|byte| byte ^ mask));
    bytes[0] ^= 0x80;
    let whole = precision.checked_sub(scale)?;
    let full_groups = std::iter::repeat_n(9, whole / 9 + scale / 9);
    let groups = [whole % 9]
        .into_iter()
        .chain(full_groups)
        .chain([scale % 9]);
    let (mut rest, mut digits) = (&bytes[..], String::new());
    for width in groups.filter(|width| *width > 0) {
        let group = big_endian(rest.split_off(..packed_size(width))?);
        if group >= 10_u64.pow(width as u32) {
            return None;
        }
        write!(digits, "{group:0width$}").ok()?;
    }
    let (mut integer, fraction) = digits.split_at(whole);
    if !zerofill {
        integer = integer.trim_start_matches('0');
    }
    let sign = if is_negative { "-" } else { "" };
    let point = if scale > 0 { "." } else { "" };
    Some(format!("{sign}{integer:0>1}{point}{fraction}"))
}

/// Hours, minutes and seconds, from the bits that hold them.
pub(super) fn clock(bits: u64) -> (u32, u8, u8) {
    (
        (bits >> 12) as u32,
        (bits >> 6 & 63) as u8,
        (bits & 63) as u8,
    )
}

/// A `DATETIME`, from the bits of its whole seconds.
pub(super) fn datetime(bits: u64, micros: u32) -> Value {
    let (months, day) = (bits >> 22, (bits >> 17 & 31) as u8);
    let (hour, minute, second) = clock(bits & 0x1_ffff);
    let (year, month) = ((months / 13) as u16, (months % 13) as u8);
    Value::Date(year, month, day, hour as u8, minute, second, micros)
}

fn temporal(code: u8, bytes: &[u8]) -> Option<Value> {
    // Each byte after those of the seconds adds two decimal places.
    let split = |number: u64, whole_bytes: usize| {
        let more = (bytes.len() - whole_bytes) as u32;
        let unit = 100_u32.pow(3_u32.checked_sub(more)?);
        let micros = (number & ((1 << (8 * more)) - 1)) as u32 * unit;
        (micros < 1_000_000).then_some((number >> (8 * more), micros))
    };
    let (number, zero) = (big_endian(bytes), 1 << (8 * bytes.len().min(8) - 1));
    Some(match code {
        code::DATE => {
            let bits = little_endian(bytes);
            Value::Date(
                (bits >> 9) as u16,
                (bits >> 5 & 15) as u8,
                (bits & 31) as u8,
                0,
                0,
                0,
                0,
            )
        }
        code::TIME => {
            let (bits, micros) = split(number.abs_diff(zero), 3)?;
            let (hours, minutes, seconds) = clock(bits);
            Value::Time(
                number < zero,
                hours / 24,
                (hours % 24) as u8,
                minutes,
                seconds,
                micros,
            )
        }
        code::DATETIME => {
            let (bits, micros) = split(number.checked_sub(zero)?, 5)?;
            datetime(bits, micros)
        }
        _ if number == 0 => datetime(0, 0),
        _ => {
            let (seconds, micros) = split(number, 4)?;
            let at = DateTime::from_timestamp(seconds.cast_signed(), 0)?;
            let [month, day, hour, minute, second] =
                [at.month(), at.day(), at.hour(), at.minute(), at.second()].map(|n| n as u8);
            Value::Date(at.year() as u16, month, day, hour, minute, second, micros)
        }
    })
}
