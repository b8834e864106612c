//! What a store tells the `metrics` facade. Install a recorder before you open the store.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Gauge, Label, gauge};
use pagewake_recoverylog::{Bookmark, Position, runtime, scheduler};

use crate::context::StoreContext;
use crate::pages::page_store::PageStore;
use crate::pages::partial::unfetched_bytes;
use crate::pages::version::Version;

/// Figures are sampled, so that commits do not pay for them and ages grow on an idle store.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub fn labels(context: &StoreContext) -> Vec<Label> {
    let directory = context.config.directory.display().to_string();
    vec![Label::new("store", directory)]
}

/// Calls `sample` until it returns `None`.
pub fn keep_sampling(
    context: &StoreContext,
    mut sample: impl FnMut() -> Option<()> + Send + 'static,
) {
    if context.config.tuning.timers && scheduler::current().is_none() {
        runtime::handle().spawn(async move {
            while sample().is_some() {
                tokio::time::sleep(runtime::until_tick(SAMPLE_INTERVAL)).await;
            }
        });
    }
}

/// The gauges that a primary and a standby both have.
pub struct Gauges {
    position: Gauge,
    snapshot_age: Gauge,
    unfetched: Gauge,
}

impl Gauges {
    pub(crate) fn new(context: &StoreContext) -> Self {
        Self {
            position: gauge!("pagewake_position", labels(context)),
            snapshot_age: gauge!("pagewake_snapshot_age_seconds", labels(context)),
            unfetched: gauge!("pagewake_unfetched_bytes", labels(context)),
        }
    }

    pub(crate) fn set(&self, position: Position, page_store: &PageStore) {
        self.position.set(position.get() as f64);
        // This runs on the shared runtime, which must not wait for a large record.
        let look = |version: &Version| {
            (
                version.catalog.clone(),
                unfetched_bytes(&version.on_disk.flushed),
            )
        };
        if let Some((catalog, unfetched)) = page_store.try_inspect(look) {
            self.unfetched.set(unfetched as f64);
            let age = catalog.snapshots.last().map(|newest| {
                let taken = Bookmark::from(&newest.bookmark).chain.clock();
                taken.elapsed().unwrap_or_default().as_secs_f64()
            });
            self.snapshot_age.set(age.unwrap_or(f64::NAN));
        }
    }
}

/// `look` gives the standby's position, lag and page store, or `None` once it has ended.
pub fn watch_standby(
    context: &StoreContext,
    look: impl Fn() -> Option<(Position, Duration, Arc<PageStore>)> + Send + 'static,
) {
    let lag = gauge!("pagewake_standby_lag_seconds", labels(context));
    let gauges = Gauges::new(context);
    keep_sampling(context, move || {
        let Some((position, behind, page_store)) = look() else {
            lag.set(0.0);
            return None;
        };
        lag.set(behind);
        gauges.set(position, &page_store);
        Some(())
    });
}
