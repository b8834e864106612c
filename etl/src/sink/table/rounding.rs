//! Refuses values that a server's column would not keep whole.

use crate::batch::Batch;
use crate::driver::Target;
use crate::error::{Error, Result};
use crate::schema::Type;
use crate::time;
use crate::value::{Digits, Kind, Value};

/// Servers round what has more decimals than a column keeps, and say nothing.
pub(super) fn refuse_rounding(target: &Target, batch: &Batch) -> Result<()> {
    for (column, place) in &target.columns {
        let kept = match column.ty {
            Type::Decimal(Some((_, scale))) => usize::from(scale),
            Type::Timestamp { digits, .. } => usize::from(digits),
            Type::Int | Type::Date => 0,
            _ => continue,
        };
        for row in 0..batch.len() {
            let value = batch.get(row, *place);
            let needed = match (value, column.ty) {
                (Value::Bytes(Kind::Text | Kind::Timestamp, text), Type::Timestamp { .. }) => {
                    time::fraction_digits(text)
                }
                (Value::Bytes(_, text), Type::Date) => usize::from(time::has_time_of_day(text)),
                (Value::Float(_) | Value::Bytes(Kind::Text | Kind::Decimal, _), _) => {
                    Digits::parse(value.to_text().as_bytes())
                        .map_or(0, |digits| digits.fraction.len())
                }
                _ => 0,
            };
            if needed > kept {
                return Err(Error::value(
                    row,
                    &column.name,
                    format!("its type {} would round {value}", column.declared),
                ));
            }
        }
    }
    Ok(())
}
