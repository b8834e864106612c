//! How the command's process uses the allocator. The library leaves that to its host.

/// glibc gives each thread an arena, and each arena keeps the most it ever held. Background work
/// moves from thread to thread, so a long job would grow by megabytes for each.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
pub fn share_arenas() {
    if std::env::var_os("MALLOC_ARENA_MAX").is_some() {
        return;
    }
    // SAFETY: this only sets a limit, which glibc reads when a thread first allocates.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
}

#[cfg(not(target_env = "gnu"))]
pub fn share_arenas() {}
