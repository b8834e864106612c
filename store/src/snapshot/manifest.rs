//! The bytes and names of manifests.

use pagewake_proto::{Manifest, ManifestFile, SnapshotRef};
use pagewake_recoverylog::{Bookmark, Cipher, Position};

use super::envelope;
use crate::error::{Error, Result};
use crate::pages::layer::MAX_FILE_BYTES;

pub const MANIFESTS: &str = "manifests";

/// Names sort by position.
pub fn name(bookmark: &Bookmark) -> String {
    let chain = &bookmark.chain;
    format!("{:020}-{}", chain.position.get(), chain.writer)
}

pub fn name_of(snapshot: &SnapshotRef) -> String {
    name(&(&snapshot.bookmark).into())
}

/// The position of a manifest, a marker or a snapshot's file, whose names all start with it.
pub fn position(name: &str) -> Option<Position> {
    name.split_once('-')?.0.parse().ok().map(Position::new)
}

pub fn encode(manifest: &Manifest, cipher: Option<&Cipher>) -> Vec<u8> {
    let path = format!("{MANIFESTS}/{}", name(&(&manifest.bookmark).into()));
    envelope::encode(&path, manifest, cipher)
}

/// Reads the manifest of this name.
pub fn decode(name: &str, bytes: &[u8], cipher: Option<&Cipher>) -> Result<Manifest> {
    let manifest: Manifest = envelope::decode(&format!("{MANIFESTS}/{name}"), bytes, cipher)?;
    // These names become paths.
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    let is_plain =
        |name: &str| !name.starts_with('.') && !name.is_empty() && name.bytes().all(is_allowed);
    let is_possible = |file: &ManifestFile| {
        is_plain(&file.name)
            && is_plain(&file.object)
            && (file.borrowed.iter()).all(|borrowed| is_plain(&borrowed.object))
            && file.index_bytes <= file.size
    };
    let stored = (manifest.state.as_ref()).map_or(&[][..], |state| &state.files);
    if !manifest.files.iter().all(is_possible)
        || !stored.iter().all(|file| file.size <= MAX_FILE_BYTES)
    {
        return Err(Error::damaged(format!(
            "the snapshot manifest {name} names an impossible file"
        )));
    }
    Ok(manifest)
}

pub fn position_of(name: &str) -> Position {
    position(name).unwrap_or_default()
}
