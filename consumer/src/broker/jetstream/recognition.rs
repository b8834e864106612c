//! Tells whether a stream is the one that a checkpoint was saved for.
//!
//! Messages that were seen are the best evidence. The time of creation changes when a stream is
//! restored from a backup, and on some servers when it is updated between two restarts.

use pagewake_recoverylog::NatsLink;

use super::stream::{Info, Stream, nanos_of};
use crate::checkpoint::Checkpoint;
use crate::error::Result;

/// Refuses another stream, unless it was made at the time `accepted`. Then the checkpoint moves.
pub async fn recognize(
    stream: &Stream,
    link: &NatsLink,
    info: &Info,
    accepted: Option<u64>,
    checkpoint: &mut Checkpoint,
) -> Result<()> {
    if let Some(evidence) = find_difference(stream, link, info, checkpoint).await? {
        if accepted.is_none() || accepted != nanos_of(&info.created) {
            return Err(checkpoint.replaced(format_args!(
                "{evidence} (to go on with this stream, set accept_stream to {:?})",
                info.created
            )));
        }
        let next = first_unseen(stream, link, info, checkpoint).await?;
        tracing::warn!(
            "{}: going on at offset {next}",
            checkpoint.replaced(evidence)
        );
        (checkpoint.next, checkpoint.last, checkpoint.seen) = (Some(next), None, None);
    }
    checkpoint.created.clone_from(&info.created);
    Ok(())
}

async fn find_difference(
    stream: &Stream,
    link: &NatsLink,
    info: &Info,
    checkpoint: &Checkpoint,
) -> Result<Option<String>> {
    let (next, end) = (checkpoint.next.unwrap_or(1), info.state.last_seq);
    if next > end + 1 {
        return Ok(Some(format!(
            "the next offset to read is {next}, but it ends at {end}"
        )));
    }
    let mut is_known = checkpoint.created.is_empty() || checkpoint.created == info.created;
    for stamp in checkpoint.stamps() {
        let found = stream.find(link, stamp.offset, ">").await?;
        if let Some(found) = found.filter(|found| found.offset == stamp.offset) {
            if found.nanos != stamp.nanos {
                return Ok(Some(format!(
                    "it has another message at offset {}",
                    stamp.offset
                )));
            }
            is_known = true;
        }
    }
    // A stream that was really made at that time would hold nothing older.
    is_known |= info.state.first().is_some_and(|first| {
        let mut stamps = checkpoint.stamps();
        Some(first.nanos) < nanos_of(&info.created)
            && stamps.all(|seen| seen.offset < first.offset || seen.nanos >= first.nanos)
    });
    Ok((!is_known).then(|| {
        format!(
            "it was made at {}, not {}",
            info.created, checkpoint.created
        )
    }))
}

/// Offsets mean nothing in another stream, so this searches by time.
async fn first_unseen(
    stream: &Stream,
    link: &NatsLink,
    info: &Info,
    checkpoint: &Checkpoint,
) -> Result<u64> {
    let is_passed = |offset| Some(offset) < checkpoint.next;
    let times = checkpoint
        .stamps()
        .map(|stamp| stamp.nanos + u64::from(is_passed(stamp.offset)));
    let unseen_from = times.max().unwrap_or(0);
    let (mut low, mut high) = (info.state.first_seq.max(1), info.state.last_seq + 1);
    while low < high {
        let middle = low + (high - low) / 2;
        match stream.find(link, middle, ">").await? {
            Some(found) if found.nanos < unseen_from => low = found.offset + 1,
            _ => high = middle,
        }
    }
    Ok(low)
}
