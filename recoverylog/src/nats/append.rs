//! One append. [`crate::network::Tip`] explains the comparisons around it.
//!
//! `Nats-Expected-Last-Msg-Id` would have the server compare, but cannot be used. NATS 2.10 forgets
//! the last id if it restarts after the duplicate window, and each replica checks the header for
//! itself, so a restarted replica would turn down an append that the others store.
//!
//! Up to NATS 2.11, a leader passes every append on, and each replica checks the fence. From 2.12
//! on, only the leader does. So while a cluster is upgraded, a new replica stores an append that its
//! old leader turns down, and the copies of the log differ from there on. An append that may be too
//! late is therefore sent only after a look at the log's end. That leaves a true race, whose damage
//! the chain reveals.

use std::time::Duration;

use bytes::Bytes;

use super::stream::{Fence, Wanted};
use super::streams::Streams;
use crate::backend::Appended;
use crate::error::{LogError, Result};
use crate::ids::Slot;
use crate::network::{KnownSlot, replaced_slot};

/// How long the last append is trusted without a comparison. An election takes longer, and so does
/// a restart with a takeover.
pub const TRUSTED_FOR: Duration = Duration::from_secs(1);

impl Streams {
    pub(super) async fn append(&self, slot: Slot, bytes: Bytes) -> Result<Appended> {
        // The append goes over this link or not at all, so no restart can come between it and the
        // checks.
        let link = self.log.connection.link().await?;
        if !self.sync.is_confirmed_over(&link) {
            self.sync
                .confirm(&self.log, &self.existing().await?)
                .await?;
        }
        if slot <= self.tip.highest() && self.is_filled(slot).await? {
            return Ok(Appended::Taken);
        }
        let attempt = self.tip.attempt(slot, &bytes, link.id);
        if let known @ Some(_) = attempt.to_compare_before() {
            let (compared, info) = futures::join!(self.compare(known), self.log.info());
            compared?;
            if let Some(info) = info? {
                if slot.0 <= info.state.last_seq {
                    return Ok(Appended::Taken);
                }
                // A leader without a majority would queue each try behind the one before.
                self.log.require_majority(&info)?;
            }
        }
        let fence = match *self.miscounting_link.lock() == Some(link.id) {
            true => Fence::LastMessage,
            false => Fence::Counter,
        };
        let publishing = self.log.publish_after(&link, fence, slot.0 - 1, bytes);
        match publishing.await {
            Ok(true) => {
                self.compare(attempt.to_compare_after()).await?;
                attempt.finish();
                Ok(Appended::Written)
            }
            Ok(false) => self.explain_refusal(slot, fence, link.id).await,
            // A cluster looks at its quota first, so an earlier try may have filled the slot.
            Err(full @ LogError::Full(_)) => match self.is_filled(slot).await {
                Ok(true) => Ok(Appended::Taken),
                Ok(false) | Err(LogError::Unavailable(_)) => Err(full),
                Err(error) => Err(error),
            },
            Err(error) => Err(error),
        }
    }

    /// The server has said that the log does not end right before `slot`.
    async fn explain_refusal(&self, slot: Slot, fence: Fence, link: u64) -> Result<Appended> {
        let info = self.find_head(slot.0).await?;
        if (info.as_ref()).is_some_and(|info| slot.0 <= info.state.last_seq) {
            return Ok(Appended::Taken);
        }
        // On a cluster, another append is on its way. A lone server is mistaken, so the next try
        // asks in the other way.
        let is_alone = info.is_some_and(|info| info.config.num_replicas == 1);
        let miscounts = is_alone && matches!(fence, Fence::Counter);
        *self.miscounting_link.lock() = miscounts.then_some(link);
        Err((self.log).unavailable(format!("slot {slot} is neither free nor filled")))
    }

    async fn is_filled(&self, slot: Slot) -> Result<bool> {
        let info = self.find_head(slot.0).await?;
        Ok(info.is_some_and(|info| slot.0 <= info.state.last_seq))
    }

    async fn compare(&self, known: Option<KnownSlot>) -> Result<()> {
        let Some(known) = known else {
            return Ok(());
        };
        match self.log.get(Wanted::Sequence(known.slot.0)).await? {
            Some(found) if known.matches(&found, found.len() as u64) => Ok(()),
            Some(_) => Err(replaced_slot(self.log.place(), known.slot)),
            None => match self.explain_gap(known.slot).await? {
                // A successor has trimmed it, or it has expired. The sequence then decides.
                LogError::Trimmed { .. } => Ok(()),
                error => Err(error),
            },
        }
    }
}
