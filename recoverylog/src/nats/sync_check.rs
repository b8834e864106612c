//! Refuses to write to a stream unless its servers sync before they acknowledge.
//!
//! Every server that holds a replica must be shown to. One that is down cannot be asked, and a
//! failover must work without it. It acknowledges nothing meanwhile, and is asked when it is back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::time::timeout_at;

use super::info::Info;
use super::link::Link;
use super::progress::REQUEST_TIMEOUT;
use super::stream::Stream;
use super::sync_reports::{self, REPORT_SUBJECT};
use crate::error::Result;

/// A server can restart with other settings between two looks at the stream's peers.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(60);
/// Once enough servers have answered, the others get this much longer.
const STRAGGLER_WAIT: Duration = Duration::from_millis(250);
/// A server that has just stopped or started gives no report. After this, appends stop until it does.
const GRACE: Duration = Duration::from_secs(6);
const OPT_OUT: &str = "To accept that a power cut can lose acknowledged commits, put sync=unchecked in the URL or set NATS_SYNC=unchecked";

#[derive(Default)]
pub struct SyncCheck {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The servers that have been shown to sync, and have not been down since.
    shown: Vec<String>,
    /// The link over which the check last passed, and when. A refusal clears it.
    passed: Option<(u64, Instant)>,
    unanswered_since: Option<Instant>,
}

/// What one round of questions found.
#[derive(Default)]
struct Answers {
    syncs: BTreeMap<String, bool>,
    failures: Vec<String>,
    /// Nothing serves the request, and the URL names no monitoring port.
    cannot_ask: bool,
}

impl SyncCheck {
    /// A new link may lead to a server that has restarted with other settings.
    pub fn is_confirmed_over(&self, link: &Link) -> bool {
        matches!(self.state.lock().passed, Some((id, _)) if id == link.id)
    }

    /// Asks the servers that `info` names, unless they have answered lately.
    pub async fn confirm(&self, stream: &Stream, info: &Info) -> Result<()> {
        let link = stream.connection.link().await?;
        if !stream.connection.url().requires_sync()? {
            self.state.lock().passed = Some((link.id, Instant::now()));
            return Ok(());
        }
        let live = live_holders(info, &link);
        let (shown, passed) = {
            let mut state = self.state.lock();
            state.shown.retain(|name| live.contains(name));
            let passed = state.passed.filter(|(id, _)| *id == link.id);
            (state.shown.clone(), passed)
        };
        let is_routine = passed.is_some() && shown.len() == live.len();
        if is_routine && passed.is_some_and(|(_, at)| at.elapsed() < ASK_AGAIN_AFTER) {
            self.state.lock().unanswered_since = None;
            return Ok(());
        }
        let majority = info.config.num_replicas as usize / 2 + 1;
        let suffices = |answers: &Answers| {
            let is_shown = |name| answers.syncs.contains_key(name) || shown.contains(name);
            is_routine || answers.syncs.len() >= majority && live.iter().all(is_shown)
        };
        let answers = ask(stream, info, &link, &live, suffices).await?;

        let mut state = self.state.lock();
        if let Some((name, _)) = answers.syncs.iter().find(|(_, syncs)| !**syncs) {
            *state = State::default();
            return Err(stream.refused(does_not_sync(name)));
        }
        if suffices(&answers) {
            *state = State {
                shown: live,
                passed: Some((link.id, Instant::now())),
                unanswered_since: None,
            };
            return Ok(());
        }
        let is_silent = |name: &&String| !answers.syncs.contains_key(*name);
        let silent: Vec<_> = live.iter().filter(is_silent).map(String::as_str).collect();
        if silent.is_empty() {
            return Err(stream.unavailable("too few of its servers are up"));
        }
        let since = state.unanswered_since.get_or_insert_with(Instant::now);
        if since.elapsed() < GRACE && !answers.cannot_ask {
            let cause = format!("{} has not said whether it syncs", silent.join(", "));
            return Err(stream.unavailable(cause));
        }
        state.passed = None;
        let cause = cannot_tell(&silent, &answers.failures);
        // A partition can hide some of the servers, and a standby has to outlast that.
        match answers.cannot_ask || answers.syncs.is_empty() && !answers.failures.is_empty() {
            true => Err(stream.refused(cause)),
            false => Err(stream.unavailable(cause)),
        }
    }
}

/// The leader, and the replicas that it hears from.
fn live_holders(info: &Info, link: &Link) -> Vec<String> {
    let leader = match info.cluster.leader.as_str() {
        "" => link.server().server_name,
        name => name.into(),
    };
    let heard = (info.cluster.replicas.iter()).filter(|replica| replica.is_heard());
    (heard.map(|replica| replica.name.clone()).chain([leader])).collect()
}

async fn ask(
    stream: &Stream,
    info: &Info,
    link: &Link,
    live: &[String],
    suffices: impl Fn(&Answers) -> bool,
) -> Result<Answers> {
    let (url, connected) = (stream.connection.url(), link.server());
    let (mut answers, mut deadline) = (Answers::default(), Instant::now() + REQUEST_TIMEOUT);
    let mut reports = sync_reports::ask(url, link).await?;
    while answers.syncs.len() <= info.cluster.replicas.len() || !suffices(&answers) {
        if suffices(&answers) {
            deadline = deadline.min(Instant::now() + STRAGGLER_WAIT);
        }
        match timeout_at(deadline.into(), reports.next()).await {
            Ok(Some(Ok(report))) => {
                let holds_replica = live.contains(&report.name)
                    || (info.cluster.replicas.iter()).any(|replica| replica.name == report.name);
                // A monitoring port may belong to another system that names its servers alike.
                let is_namesake =
                    report.name == connected.server_name && report.id != connected.server_id;
                if holds_replica && report.domain == info.domain && !is_namesake {
                    answers.syncs.insert(report.name, report.syncs);
                }
            }
            Ok(Some(Err(failure))) => answers.failures.push(failure),
            Ok(None) => {
                answers.cannot_ask = url.monitors()?.is_empty();
                break;
            }
            Err(_) => break,
        }
    }
    match link.is_up() {
        true => Ok(answers),
        false => Err(stream.unavailable("the connection was lost")),
    }
}

fn does_not_sync(server: &str) -> String {
    format!(
        "the server {server} acknowledges what it has not synced. Add this to its configuration, and restart it:
  jetstream {{ sync_interval: always }}
{OPT_OUT}"
    )
}

fn cannot_tell(servers: &[&str], failures: &[String]) -> String {
    let failures: String = failures.iter().map(|text| format!(" ({text})")).collect();
    format!(
        "cannot tell whether the server {} syncs before it acknowledges{failures}. Each server needs:
  jetstream {{ sync_interval: always }}
and a way to show it. Either add a monitoring port to each, and list them all in the URL as ?monitor=http://HOST:8222,…
  http_port: 8222
or, if the servers have accounts, add to the system account (here SYS) and to this one (here APP):
  SYS {{ exports: [{{ service: \"{REPORT_SUBJECT}\", response_type: stream, accounts: [APP] }}] }}
  APP {{ imports: [{{ service: {{ account: SYS, subject: \"{REPORT_SUBJECT}\" }} }}] }}
and let this user publish to that subject.
{OPT_OUT}",
        servers.join(", ")
    )
}
