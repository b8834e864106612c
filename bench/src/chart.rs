//! The ratios against plain SQLite, as bars that grow either way from 1.

use serde_json::{Map, Value};

const BARS: [(&str, &str); 13] = [
    ("commit_pipelined", "Pipelined commits"),
    (
        "commit_pipelined_vs_unsynced",
        "The same, over unsynced SQLite",
    ),
    ("nats_pipelined", "Pipelined commits, on NATS"),
    ("commit_threads", "Commits from eight threads"),
    ("commit_awaited", "Awaited commits"),
    ("wal_mode", "Awaited commits, WAL mode"),
    ("commit_extension", "Awaited commits, extension"),
    ("orders", "TPC-C-like mix, extension"),
    ("bulk_load", "Bulk load"),
    ("point_read", "Point reads, cached"),
    ("point_read_large", "Point reads, 10 × the cache"),
    ("scan", "Scan, 10 × the cache"),
    ("sqlite_sync", "sync from a SQLite file"),
];
const ROW_HEIGHT: usize = 26;
/// Where a ratio of 1 is drawn.
const LEVEL_X: f64 = 360.0;
const PIXELS_PER_DOUBLING: f64 = 60.0;

pub fn svg(figures: &Map<String, Value>) -> String {
    let measured = BARS
        .iter()
        .filter_map(|(key, label)| Some((label, figures.get(*key)?.as_f64()?)));
    let (mut bars, mut y) = (String::new(), 40);
    for (label, ratio) in measured {
        let length = ratio.log2() * PIXELS_PER_DOUBLING;
        let colour = if ratio < 1.0 { "#c8553d" } else { "#2a6f97" };
        bars += &format!(
            "<text x='10' y='{baseline}'>{label}</text>\
             <rect x='{:.0}' y='{y}' width='{:.0}' height='18' fill='{colour}'/>\
             <text x='{:.0}' y='{baseline}'>{ratio:.2}</text>\n",
            LEVEL_X + length.min(0.0),
            length.abs(),
            LEVEL_X + length.max(0.0) + 6.0,
            baseline = y + 14,
        );
        y += ROW_HEIGHT;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='22' font-weight='bold'>Pagewake's rate over plain SQLite's (log scale; the line is 1)</text>\n\
         {bars}<path d='M{LEVEL_X} 34V{y}' stroke='black'/>\n</svg>\n",
        y + 8
    )
}
