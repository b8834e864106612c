//! The pages of one file that SQLite reads in place, without a copy.
//!
//! A block never changes while it is shared, and SQLite lets go of such a page before it writes
//! it. It is always safe to decline: SQLite then turns to its own cache and to `xRead`.

use std::ops::{Range, RangeInclusive};

use prefetch_index::prefetch_index;

use crate::block::{BLOCK_BYTES, Block};
use crate::error::Result;

/// About as many pages as SQLite's default cache holds.
const REMEMBERED_PAGES: usize = 512;
/// The values of `cache_size` up to that default: KiB if negative, and otherwise pages.
const SMALL_CACHE_SIZES: RangeInclusive<i64> = -2000..=REMEMBERED_PAGES as i64;
/// A cursor holds one page for each level of its tree, and the hot ones are not among these.
const MAX_HELD: usize = 64;
const CPU_LINE_BYTES: usize = 64;

#[derive(Default)]
pub(super) struct InPlace {
    /// Nothing is mapped, so it only matters whether this is zero.
    mmap_size: i64,
    /// A reader takes a page in place without a look at its own cache, which would then be wasted.
    has_large_cache: bool,
    held: Vec<Block>,
    /// Empty until the first page is asked for.
    recent: Vec<Recent>,
}

#[derive(Clone, Copy, Default)]
struct Recent {
    page: u32,
    /// It was asked for again, and keeps its place against one newcomer.
    is_hot: bool,
}

impl InPlace {
    /// Returns the size before. A negative one only asks.
    pub fn exchange_mmap_size(&mut self, size: i64) -> i64 {
        match size {
            ..0 => self.mmap_size,
            _ => std::mem::replace(&mut self.mmap_size, size),
        }
    }

    pub fn note_pragma(&mut self, name: &str, argument: Option<&str>) {
        if let Some(size) = argument
            && name.eq_ignore_ascii_case("cache_size")
        {
            let is_small = size
                .parse()
                .is_ok_and(|size| SMALL_CACHE_SIZES.contains(&size));
            self.has_large_cache = !is_small;
        }
    }

    /// The page's address, good until [`Self::release`].
    pub fn hold(
        &mut self,
        page: Range<u64>,
        block_of: impl FnOnce(Range<u64>) -> Result<Option<Block>>,
    ) -> Result<Option<*const u8>> {
        let (start, length) = (page.start % BLOCK_BYTES as u64, page.end - page.start);
        let is_in_one_block = length > 0 && start + length <= BLOCK_BYTES as u64;
        let is_wanted = self.mmap_size > 0 && !self.has_large_cache;
        if !(is_wanted && is_in_one_block)
            || self.held.len() == MAX_HELD
            || self.came_recently((page.start / length) as u32)
        {
            return Ok(None);
        }
        Ok(block_of(page)?.map(|block| {
            let bytes = &block.with_slack()[start as usize..];
            // A search of the page would otherwise wait for memory at each of its steps.
            for line in (0..length as usize).step_by(CPU_LINE_BYTES) {
                prefetch_index(bytes, line);
            }
            let address = bytes.as_ptr();
            self.held.push(block);
            address
        }))
    }

    pub fn release(&mut self, address: *const u8) {
        let has_it = |block: &Block| block.as_ptr_range().contains(&address);
        if let Some(at) = self.held.iter().rposition(has_it) {
            self.held.swap_remove(at).recycle();
        }
    }

    /// Such a page is better off in SQLite's cache, which keeps it parsed and takes no locks.
    fn came_recently(&mut self, page: u32) -> bool {
        self.recent.resize(REMEMBERED_PAGES, Recent::default());
        let recent = &mut self.recent[page as usize % REMEMBERED_PAGES];
        let is_same = recent.page == page;
        if !std::mem::replace(&mut recent.is_hot, is_same) {
            recent.page = page;
        }
        is_same
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn switched_on() -> InPlace {
        InPlace {
            mmap_size: 1,
            ..InPlace::default()
        }
    }

    fn hold(pages: &mut InPlace, index: u64, bytes: u64, block: &Block) -> Option<*const u8> {
        let page = index * bytes..(index + 1) * bytes;
        pages.hold(page, |_| Ok(Some(block.clone()))).unwrap()
    }

    #[test]
    fn a_page_is_given_only_if_one_block_has_all_of_it() {
        let (mut pages, block) = (switched_on(), Block::zeros());
        assert_eq!(hold(&mut pages, 1, 4096, &block), Some(block.as_ptr()));
        let fourth = block[3 * 512..].as_ptr();
        assert_eq!(hold(&mut pages, 8 + 3, 512, &block), Some(fourth));
        // SQLite reads a page's cell offsets as aligned numbers.
        assert_eq!(fourth.addr() % 8, 0);
        assert_eq!(hold(&mut pages, 2, 8192, &block), None);
    }

    #[test]
    fn a_block_is_held_until_each_of_its_pages_is_released() {
        let (mut pages, mut block) = (switched_on(), Block::zeros());
        let [first, last] = [8, 15].map(|index| hold(&mut pages, index, 512, &block).unwrap());
        pages.release(last);
        pages.release(std::ptr::null());
        block.edit().fill(1);
        assert_eq!((pages.held[0].as_ptr(), pages.held[0][0]), (first, 0));
        pages.release(first);
        assert!(pages.held.is_empty());
    }

    #[test]
    fn a_size_of_zero_takes_effect_though_a_page_is_held() {
        let (mut pages, block) = (switched_on(), Block::zeros());
        hold(&mut pages, 1, 4096, &block).unwrap();
        assert_eq!(
            [-1, 0, -1].map(|size| pages.exchange_mmap_size(size)),
            [1, 1, 0]
        );
        assert_eq!(hold(&mut pages, 2, 4096, &block), None);
    }

    #[test]
    fn only_so_many_are_held() {
        let (mut pages, block) = (switched_on(), Block::zeros());
        let given = (1..200).filter_map(|index| hold(&mut pages, index, 4096, &block));
        assert_eq!(given.count(), MAX_HELD);
        pages.release(block.as_ptr());
        assert!(hold(&mut pages, 200, 4096, &block).is_some());
    }

    #[test]
    fn a_hot_page_is_left_to_sqlite_though_others_pass_through_its_place() {
        let (mut pages, block) = (switched_on(), Block::zeros());
        let mut is_given = |index| hold(&mut pages, index, 4096, &block).is_some();
        assert!(is_given(1));
        for turn in 1..10 {
            assert!(!is_given(1));
            assert!(is_given(1 + turn * REMEMBERED_PAGES as u64));
        }
    }
}
