//! The log that a crash at some position would have left.

use std::sync::Arc;

use crate::backend::Backend;
use crate::chain::{Bookmark, Chain};
use crate::error::{LogError, Result};
use crate::frame::{self, Part, SlotHeader};
use crate::ids::{Position, Slot};
use crate::player::Player;

const SLOT_BYTES: usize = 1 << 20;

/// Copies the records up to `last` from a log that was never trimmed to an empty file log.
pub fn copy_prefix(from: Arc<dyn Backend>, to: &dyn Backend, last: Position) -> Result<()> {
    let mut player = Player::new(from, Bookmark::default());
    let (mut chain, mut slot, mut payload) = (Chain::default(), Slot::FIRST, Vec::new());
    to.prepare_to_write("a copy")?;
    while chain.position < last {
        let played = player
            .play_backlog()?
            .ok_or(LogError::Diverged { position: last })?;
        frame::put_record(&mut payload, &mut chain, &played.record)
            .map_err(|violation| LogError::Io(violation.to_string().into()))?;
        if payload.len() >= SLOT_BYTES || chain.position == last {
            let header = SlotHeader {
                part: Part::Whole,
                slot,
                store: player.tip().store,
                writer: chain.writer,
                is_encrypted: false,
            };
            to.append(slot, frame::encode_slot(header, &payload))?;
            payload.clear();
            slot = slot.next();
        }
    }
    to.release();
    Ok(())
}
