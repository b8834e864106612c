//! What the group `cold` measures.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pagewake::Status;
use pagewake_tests::network::{Minio, Proxy, Seaweed};
use tempfile::TempDir;

use super::litestream::Litestream;
use super::node::Lost;
use super::orders;
use crate::harness::{Bench, run, scratch, seconds};
use crate::store::recovery::{file_url, open_whole};

const LATENCY: Duration = Duration::from_millis(20);
/// Round trips are counted by how much longer a query takes when each costs this much more.
const MORE_LATENCY: Duration = Duration::from_millis(200);
const BYTES_PER_SECOND: u64 = 100_000_000;

/// One database, in each of the places that are compared.
struct Copies {
    rows: u64,
    status: Status,
    local: Lost,
    /// The log is local, and the snapshots are behind the link.
    linked: Lost,
    litestream: Option<Litestream>,
    directory: TempDir,
}

impl Copies {
    fn make(name: &str, bytes: u64, server: &Minio, link: &Proxy) -> Result<Self> {
        let directory = scratch()?;
        let file = directory.path().join("orders.db");
        let rows = orders::generate(&file, bytes)?;
        let lost = |log: &str, port: Option<u16>| Lost {
            log: file_url(&directory.path().join(log)),
            snapshots: port.map(|port| Seaweed::url_at(port, name)),
        };
        let local = lost("local", None);
        lost("linked", Some(server.port)).make(&file, rows)?;
        let linked = lost("linked", Some(link.port));
        // The log learns the link's address.
        linked.builder(scratch()?.path()).open()?.close()?;
        Ok(Self {
            rows,
            status: local.make(&file, rows)?,
            local,
            linked,
            litestream: Litestream::replicate(&file, server.port, name)?,
            directory,
        })
    }

    /// From starting a shell in an empty directory to its answer for a random row.
    fn query_ms(&self, shell: impl FnOnce(&Path) -> Result<Command>) -> Result<f64> {
        let (empty, id) = (scratch()?, fastrand::u64(1..=self.rows));
        let mut command = shell(empty.path())?;
        let (start, mut answer) = (Instant::now(), String::new());
        let mut child = (command.stdin(Stdio::piped()).stdout(Stdio::piped())).spawn()?;
        let (input, output) =
            (child.stdin.as_mut().zip(child.stdout.as_mut())).context("no pipe")?;
        writeln!(input, "SELECT id, email FROM orders WHERE id = {id};")?;
        BufReader::new(output).read_line(&mut answer)?;
        let taken = start.elapsed();
        let is_right = child.wait()?.success() && answer.starts_with(&format!("{id}|"));
        ensure!(is_right, "{command:?} answered {answer:?}");
        Ok(taken.as_secs_f64() * 1e3)
    }

    fn ours_ms(&self, store: &Lost) -> Result<f64> {
        self.query_ms(|empty| store.shell(empty))
    }
}

pub fn cold(bench: &mut Bench) -> Result<()> {
    let server = Minio::start();
    let link = Proxy::to(server.port);
    let small = Copies::make("small", 50_000_000, &server, &link)?;
    let large = Copies::make("large", bench.scaled(5_000_000_000), &server, &link)?;
    let on_s3 = |port| Lost {
        log: Seaweed::url_at(port, "whole"),
        snapshots: None,
    };
    on_s3(server.port).make(&small.directory.path().join("orders.db"), small.rows)?;
    run(Command::new("sync").arg("-f").arg(large.directory.path()))?;
    link.set_rate(8 * BYTES_PER_SECOND);

    let [
        local_small,
        local_large,
        linked_small,
        linked_large,
        slower,
        all_linked,
    ] = bench.medians(|| {
        link.set_http_latency(LATENCY + MORE_LATENCY);
        let slower = large.ours_ms(&large.linked)?;
        link.set_http_latency(LATENCY);
        Ok([
            small.ours_ms(&small.local)?,
            large.ours_ms(&large.local)?,
            small.ours_ms(&small.linked)?,
            large.ours_ms(&large.linked)?,
            slower,
            small.ours_ms(&on_s3(link.port))?,
        ])
    })?;
    let bytes = large.status.databases[0].1 as f64;
    let sizes = |large: f64, small: f64| {
        format!(
            "{large:.0} ms at {:.0} MB, {small:.0} ms at 50 MB",
            bytes / 1e6
        )
    };
    bench.report(
        "cold_query_ms",
        local_large,
        sizes(local_large, local_small),
    );
    let growth = linked_large / linked_small;
    bench.report(
        "cold_query_growth",
        growth,
        sizes(linked_large, linked_small),
    );
    let trips = (slower - linked_large) / MORE_LATENCY.as_millis() as f64;
    let measured = format!("{slower:.0} ms with {MORE_LATENCY:?} more for each request");
    bench.report("cold_query_round_trips", trips, measured);
    bench.report(
        "cold_query_s3_log_ms",
        all_linked,
        "with the log behind the link too",
    );

    match small.litestream.as_ref().zip(large.litestream.as_ref()) {
        Some((of_small, of_large)) => {
            let [theirs_small, theirs_large] = bench.medians(|| {
                Ok([
                    small.query_ms(|empty| Ok(of_small.shell(link.port, empty)))?,
                    large.query_ms(|empty| Ok(of_large.shell(link.port, empty)))?,
                ])
            })?;
            let measured = format!("Litestream {}", sizes(theirs_large, theirs_small));
            bench.report(
                "cold_query_vs_litestream",
                theirs_large / linked_large,
                measured,
            );
        }
        None => {
            println!("cold_query_vs_litestream: NOT RUN, without LITESTREAM and LITESTREAM_VFS")
        }
    }

    let packed = large.status.snapshot_bytes as f64;
    let measured = format!("{:.0} MB for {:.0} MB", packed / 1e6, bytes / 1e6);
    bench.report("snapshot_size", packed / bytes, measured);
    let empty = scratch()?;
    let whole = seconds(|| Ok(open_whole(large.linked.builder(empty.path()))?.close()?))?;
    let download = bytes / BYTES_PER_SECOND as f64;
    let measured = format!("{whole:.1} s, where the link takes {download:.1} s for the plain file");
    bench.report("cold_recovery_vs_download", download / whole, measured);
    Ok(())
}
