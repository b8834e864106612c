//! A chart of one round's faults, above the latency of its writes.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use plotters::prelude::*;

use crate::history::Outcome;
use crate::round::Round;

const WIDTH: u32 = 1100;
const LABEL_WIDTH: u32 = 280;
const ROW_HEIGHT: u32 = 14;
const LATENCY_HEIGHT: u32 = 200;
const MILLIS: std::ops::Range<f64> = 0.5..20_000.0;
const OUTCOMES: [(Outcome, RGBColor); 3] = [
    (Outcome::Ok, RGBColor(40, 140, 70)),
    (Outcome::Failed, RGBColor(200, 50, 40)),
    (Outcome::Unknown, RGBColor(240, 150, 0)),
];

pub fn svg(round: &Round) -> Result<String> {
    let kinds = Vec::from_iter(BTreeSet::from_iter(round.faults.iter().map(|f| f.kind)));
    let last = round.history.transactions.last();
    let seconds = 0.0..last.map_or(0.0, |last| last.invoked.as_secs_f64()) + 1.0;
    let faults_height = ROW_HEIGHT * kinds.len() as u32;
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH, faults_height + LATENCY_HEIGHT));
    let (upper, lower) = area.into_drawing_area().split_vertically(faults_height);

    for (row, kind) in upper.split_evenly((kinds.len(), 1)).iter().zip(&kinds) {
        row.draw_text(&kind.to_string(), &("sans-serif", 14).into(), (0, 2))?;
        let mut chart = ChartBuilder::on(row)
            .margin_left(LABEL_WIDTH)
            .build_cartesian_2d(seconds.clone(), 0.0..1.0)?;
        let faults = round.faults.iter().filter(|fault| fault.kind == *kind);
        chart.draw_series(faults.map(|fault| {
            let (start, end) = (fault.start.as_secs_f64(), fault.end.as_secs_f64());
            Rectangle::new([(start, 0.1), (end, 0.9)], BLACK.mix(0.5).filled())
        }))?;
    }

    let mut chart = ChartBuilder::on(&lower)
        .y_label_area_size(LABEL_WIDTH)
        .x_label_area_size(35)
        .build_cartesian_2d(seconds, MILLIS.log_scale())?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh().x_desc("seconds");
    mesh.y_label_formatter(&|millis| format!("{millis} ms"))
        .draw()?;
    let changes = [
        (&round.facts.promotions, BLUE),
        (&round.facts.elections, MAGENTA),
    ];
    for (times, colour) in changes {
        chart.draw_series(times.iter().map(|time| {
            let ends = [MILLIS.start, MILLIS.end].map(|y| (time.as_secs_f64(), y));
            PathElement::new(ends, colour.mix(0.4))
        }))?;
    }
    for (outcome, colour) in OUTCOMES {
        let points = slowest_writes(round, outcome);
        chart.draw_series(points.map(|point| Circle::new(point, 2, colour.filled())))?;
    }
    drop(chart);
    drop((upper, lower));
    Ok(svg)
}

/// Seconds and milliseconds, for each half second. A write without an answer is at the top.
fn slowest_writes(round: &Round, outcome: Outcome) -> impl Iterator<Item = (f64, f64)> {
    let mut slowest = BTreeMap::new();
    let all = round.history.transactions.iter();
    for write in all.filter(|t| t.outcome == outcome && t.appends().next().is_some()) {
        let latency = write.completed.map(|end| end - write.invoked);
        let millis = latency.map_or(MILLIS.end, |latency| latency.as_secs_f64() * 1000.0);
        let known = (slowest.entry(write.invoked.as_millis() / 500)).or_insert(MILLIS.start);
        *known = millis.max(*known).min(MILLIS.end);
    }
    (slowest.into_iter()).map(|(half, millis)| (half as f64 / 2.0, millis))
}
