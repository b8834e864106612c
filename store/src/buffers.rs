//! Large buffers that background work needs for a moment.
//!
//! glibc gives each thread an arena, and each arena keeps the most memory that it has ever held.
//! Background work moves between threads, so a buffer from an arena soon takes its size many times.

/// glibc maps a buffer of this size by itself, and gives it back when it is freed. Only its used
/// part takes memory, but all of it takes address space.
pub const ALWAYS_MAPPED_BYTES: usize = 33 << 20;
const LARGE_BYTES: usize = 1 << 20;

/// The capacity to ask for, for a buffer of `bytes`.
pub fn capacity_for(bytes: usize) -> usize {
    match bytes {
        ..LARGE_BYTES => bytes,
        _ => bytes.max(ALWAYS_MAPPED_BYTES),
    }
}

pub fn append(buffer: &mut Vec<u8>, bytes: &[u8]) {
    // Under `ulimit -v` there may be room only for the bytes themselves.
    let _ = buffer.try_reserve(capacity_for(buffer.len() + bytes.len()) - buffer.len());
    buffer.extend_from_slice(bytes);
}
