//! The two ways in which a branch and its parent are parted.

use super::copying::Copying;
use crate::config::Config;
use crate::context::StoreContext;
use crate::error::{Error, Result};
use crate::snapshot::pins::BranchPins;

/// Copies what the branch borrows, and then removes its pins. Returns how many bytes that was.
///
/// No manifest changes: a file that the branch has is no longer looked for in a parent. So this is
/// safe beside a primary, and can be interrupted and repeated.
pub fn detach(config: Config) -> Result<u64> {
    let context = StoreContext::find_existing(config)?;
    let repository = context.own_repository()?;
    let dependence = repository.dependence()?;
    let store = context
        .identify_log()?
        .filter(|_| !dependence.parents.is_empty());
    let store = store.ok_or_else(|| Error::config("this store is not a branch"))?;
    let total_bytes = dependence.files.iter().map(|file| file.size).sum();
    let mut copying = Copying::new(&context.config.progress, total_bytes);
    for (file, home) in dependence.files.iter().zip(&dependence.homes) {
        repository.copy(file, home)?;
        copying.advance(file.size as usize);
    }
    let pins = BranchPins::of(store, &context.directory.path, &context.log_location);
    if let Err(error) = pins.unpin(&repository, &dependence.parents) {
        tracing::warn!("the branch is independent now, but its parent still lists it: {error}");
    }
    Ok(total_bytes)
}

/// Removes the pin of the branch with this name or id.
pub fn drop_branch(config: Config, wanted: &str) -> Result<()> {
    let repository = StoreContext::find_existing(config)?.own_repository()?;
    let branches = repository.branches()?;
    let matching = branches
        .iter()
        .filter(|(id, branch)| *id == wanted || branch.name == wanted);
    let fault = match Vec::from_iter(matching.map(|(id, _)| id))[..] {
        [id] => return repository.unpin(id),
        [] => "no branch",
        _ => "several branches",
    };
    Err(Error::config(format!(
        "this store has {fault} named {wanted:?}: `pagewake status` gives the name and id of each"
    )))
}
