//! Turns the primary's own changes into patches.

use std::collections::BTreeMap;

use pagewake_proto::{Action, CopyReference, FileChange, Patch};
use pagewake_vfs::{Change, Overlay, ZERO_BLOCK, names};

use super::Version;
use crate::error::Result;
use crate::pages::moved_pages::{self, Edited};
use crate::pages::{copy_references, delta};

impl Version {
    /// Whether the block that a patch edits can be read without a fetch.
    fn has_base(&self, name: &str, index: u64, references: &[CopyReference]) -> Result<bool> {
        if self.on_disk.remote.is_none() {
            return Ok(true);
        }
        let mut wanted = BTreeMap::new();
        self.note_blocks_read((name, index), references, &mut wanted);
        self.on_disk.hold(&wanted, false)
    }

    /// Applies the primary's own changes, and returns them as patches for the log.
    pub fn record(&mut self, changes: Vec<Change>) -> Result<Vec<FileChange>> {
        self.has_recorded = true;
        let mut recorded = Vec::with_capacity(changes.len());
        for Change { name, overlay } in changes {
            let mut change = FileChange {
                name: String::from(&*name),
                ..FileChange::default()
            };
            let Some(overlay) = overlay else {
                self.remove(&name);
                change.set_action(Action::Delete);
                recorded.push(change);
                continue;
            };
            if overlay.created {
                change.set_action(Action::Create);
            }
            (change.kept_blocks, change.size) = (overlay.kept_blocks, overlay.size);
            self.start_change(&change)?;
            change.patches = self.patch(&name, overlay)?;
            let size = &mut self.changing(&name).size;
            let is_resized = std::mem::replace(size, change.size) != change.size;
            if is_resized || change.kept_blocks.is_some() || !change.patches.is_empty() {
                recorded.push(change);
            }
        }
        Ok(recorded)
    }

    fn patch(&mut self, name: &str, mut overlay: Overlay) -> Result<Vec<Patch>> {
        let (mut patches, mut rewritten) = (Vec::with_capacity(overlay.blocks.len()), Vec::new());
        let may_have_moved = overlay.blocks.len() <= moved_pages::MAX_BLOCKS
            && overlay.origins.is_empty()
            && names::role(name).0 == names::Role::Database;
        for (index, new) in overlay.blocks {
            let origins = overlay.origins.remove(&index).unwrap_or_default();
            let mut references = copy_references::from_origins(self, name, origins);
            let (edits, old) = if self.has_base(name, index, &references)? {
                let old = self.base(name, index, &references)?;
                (
                    delta::diff(old.as_deref().unwrap_or(&ZERO_BLOCK), &new),
                    old,
                )
            } else {
                // A commit is decided by now, so it must not depend on a fetch.
                references.clear();
                (delta::replace(&new), None)
            };
            let edited = Edited {
                index,
                old,
                new,
                edits,
                references,
            };
            match may_have_moved && edited.edits.len() >= moved_pages::MIN_EDIT_BYTES {
                true => rewritten.push(edited),
                false => patches.extend(self.put_edited(name, edited)),
            }
        }
        for edited in moved_pages::refer_to_each_other(rewritten) {
            patches.extend(self.put_edited(name, edited));
        }
        Ok(patches)
    }

    /// `None` if nothing has changed.
    fn put_edited(&mut self, name: &str, edited: Edited) -> Option<Patch> {
        if edited.edits.is_empty() && edited.references.is_empty() {
            return None;
        }
        let checksum = crc32fast::hash(&edited.new[..]);
        // Its memory can be used again only if nothing else holds it.
        drop(edited.old);
        self.put(name, edited.index, edited.new);
        Some(Patch {
            block: edited.index,
            edits: edited.edits,
            checksum,
            references: edited.references,
        })
    }
}
