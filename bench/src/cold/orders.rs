//! A plain SQLite file of typical text and numbers.

use std::path::Path;

use anyhow::Result;
use pagewake::rusqlite::{Connection, params};

const TABLE: &str = "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, email TEXT,
    city TEXT, status TEXT, quantity INTEGER, price REAL, placed_at TEXT, note TEXT)";
const INSERT: &str = "INSERT INTO orders
    VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, datetime(?7, 'unixepoch'), ?8)";
const STATUSES: [&str; 5] = ["delivered", "shipped", "paid", "pending", "returned"];
const SYLLABLES: &str = "an ba cor del en fi gar hol is jo ken li mar no ol per ra son ta vi wen";
const NOTES: &str = "please leave the parcel at front back door with a neighbour call before \
    delivery gift wrap it no receipt ring twice after five on weekdays office reception fragile \
    handle care second floor left right gate code is in email thanks do not bend urgent";

/// Words of which the first are the most common, as names and words are.
struct Words(Vec<String>);

impl Words {
    fn of(text: &str) -> Self {
        Self(text.split_whitespace().map(Into::into).collect())
    }

    fn invent(count: usize, rng: &mut fastrand::Rng) -> Self {
        let syllables = Self::of(SYLLABLES).0;
        let word = |_| {
            let parts = (0..rng.usize(2..4)).map(|_| &*syllables[rng.usize(..syllables.len())]);
            let mut word = String::from_iter(parts);
            word[..1].make_ascii_uppercase();
            word
        };
        Self((0..count).map(word).collect())
    }

    fn pick(&self, rng: &mut fastrand::Rng) -> &str {
        &self.0[(self.0.len() as f64).powf(rng.f64()) as usize - 1]
    }
}

/// Writes at least `bytes`, and returns the number of rows.
pub fn generate(file: &Path, bytes: u64) -> Result<u64> {
    let mut rng = fastrand::Rng::with_seed(1);
    let [first, last, cities] = [500, 5000, 300].map(|count| Words::invent(count, &mut rng));
    let (statuses, notes) = (Words::of(&STATUSES.join(" ")), Words::of(NOTES));
    let (db, mut rows) = (Connection::open(file)?, 0);
    db.execute_batch(&format!(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {TABLE}"
    ))?;
    let mut insert = db.prepare(INSERT)?;
    while file.metadata()?.len() < bytes {
        db.execute_batch("BEGIN")?;
        for _ in 0..1000 {
            let (first, last) = (first.pick(&mut rng), last.pick(&mut rng));
            let note = Vec::from_iter((0..rng.usize(..12)).map(|_| notes.pick(&mut rng)));
            rows += 1;
            insert.execute(params![
                format!("{first} {last}"),
                format!("{first}.{last}@example.com").to_lowercase(),
                cities.pick(&mut rng),
                statuses.pick(&mut rng),
                rng.u8(1..10),
                f64::from(rng.u32(1..500)) - 0.01,
                1_700_000_000 + rows * 3 + rng.i64(0..3),
                note.join(" "),
            ])?;
        }
        db.execute_batch("COMMIT")?;
    }
    Ok(rows as u64)
}
