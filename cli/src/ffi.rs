//! The command's calls into C that no crate wraps safely. No other module may use `unsafe`.

#![allow(unsafe_code)]

use std::ffi::CStr;

/// Applies the settings that affect the whole process, which the library leaves to its host.
pub fn configure_process() {
    // glibc gives each thread an arena, and each arena keeps the most memory it ever held.
    // Background work moves between threads, so a long job would grow by megabytes per thread.
    #[cfg(target_env = "gnu")]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: this only sets a limit, which glibc reads when a thread first allocates.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 2) };
    }
    // A write past `ulimit -f` then fails with an error, instead of killing the process silently.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Whether `sql` ends with a semicolon that ends a statement, by SQLite's own rules.
pub fn is_complete(sql: &CStr) -> bool {
    // SAFETY: the function only reads the string, which ends with a NUL and outlives the call.
    unsafe { rusqlite::ffi::sqlite3_complete(sql.as_ptr()) != 0 }
}

/// Goes on in a new process of its own session, which nobody has to wait for, and which holds none
/// of its starter's files but the standard three. It must be called before any thread is started.
pub fn detach() -> std::io::Result<()> {
    // SAFETY: with one thread, the child of a fork can do anything. Nothing in this process uses a
    // descriptor that it has inherited, and the set of signals is valid once it is emptied.
    unsafe {
        match libc::fork() {
            ..0 => return Err(std::io::Error::last_os_error()),
            0 => libc::setsid(),
            _ => libc::_exit(0),
        };
        let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
        let numbers = listed.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        for descriptor in numbers.filter(|number| *number > 2).collect::<Vec<i32>>() {
            libc::close(descriptor);
        }
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&raw mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &raw const none, std::ptr::null_mut());
        // Each connection of each process takes two descriptors here.
        let mut limit = std::mem::zeroed();
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
    Ok(())
}

/// Ends the process without running any destructor or exit handler.
pub fn exit_at_once(status: i32) -> ! {
    // SAFETY: it does not return.
    unsafe { libc::_exit(status) }
}
