//! Paces the attempts at something that has failed, and shows the failure meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use crate::error::{Error, ErrorKind, Result};
use crate::status::Reporter;

const DELAYS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
/// A takeover or a change of leader passes sooner than this, and is not worth a warning.
const WARN_EVERY: Duration = Duration::from_secs(10);
/// A node that is only to catch up gives up after this.
const ONCE_LIMIT: Duration = Duration::from_secs(30);

pub struct Retry {
    place: String,
    gives_up: bool,
    reporter: Arc<Reporter>,
    /// When the failures began, and when they were last traced.
    failing: Option<(Instant, Instant)>,
}

impl Retry {
    pub fn new(context: &Context, reporter: &Arc<Reporter>) -> Self {
        Self {
            place: context.place(reporter.get().partition),
            gives_up: context.settings.once,
            reporter: reporter.clone(),
            failing: None,
        }
    }

    /// How long to wait before the next attempt, or the error if there is to be none.
    pub fn failed(&mut self, mut error: Error) -> Result<Duration> {
        let now = Instant::now();
        let (since, warned) = self.failing.get_or_insert((now, now));
        // The mark keeps an outer retry, which reopens the shard, from starting the wait again.
        error.is_final |= self.gives_up && now - *since > ONCE_LIMIT;
        if error.kind() != ErrorKind::Unavailable || error.is_final {
            return Err(error);
        }
        let error = error.within(&self.place);
        if now - *warned > WARN_EVERY {
            *warned = now;
            tracing::warn!("{error}; it keeps trying");
        } else {
            tracing::debug!("{error}");
        }
        self.reporter.set_error(Some(error));
        Ok(((now - *since) / 4).clamp(DELAYS[0], DELAYS[1]))
    }

    pub fn succeeded(&mut self) {
        if self.failing.take().is_some() {
            self.reporter.set_error(None);
        }
    }
}
