//! The paging rule that all lists share.

use prost::Message;

/// Below the 4 MiB that gRPC clients take by default.
const MAX_BYTES: usize = 3 << 20;

/// How many items to return for a request's `page_size`.
pub fn size(requested: u32) -> usize {
    match requested {
        0 => 100,
        size => size.min(1000) as usize,
    }
}

/// A page that is being filled.
pub struct Page<T> {
    items: Vec<T>,
    room: usize,
    bytes: usize,
    has_more: bool,
}

impl<T: Message> Page<T> {
    /// An empty page for a request's `page_size`.
    pub fn new(requested: u32) -> Self {
        Self { items: Vec::new(), room: size(requested), bytes: 0, has_more: false }
    }

    /// Says whether `item` had room. The first always has.
    pub fn add(&mut self, item: T) -> bool {
        self.bytes += item.encoded_len();
        self.has_more =
            self.items.len() == self.room || (self.bytes > MAX_BYTES && !self.items.is_empty());
        self.items.extend((!self.has_more).then_some(item));
        !self.has_more
    }

    /// The items, and the token for the next page if one was turned away.
    pub fn finish(self, token_after: impl FnOnce(&T) -> String) -> (Vec<T>, String) {
        let token = self.items.last().filter(|_| self.has_more).map(token_after);
        (self.items, token.unwrap_or_default())
    }
}

/// Takes one page of `items`, and the token for the next if any are left.
pub fn take<T: Message>(
    items: impl IntoIterator<Item = T>,
    requested: u32,
    token_after: impl FnOnce(&T) -> String,
) -> (Vec<T>, String) {
    let mut page = Page::new(requested);
    items.into_iter().all(|item| page.add(item));
    page.finish(token_after)
}

#[cfg(test)]
#[test]
fn a_page_ends_at_its_count_or_its_size() {
    let page = |sizes: &[usize], requested| {
        let (items, token) =
            take(sizes.iter().map(|&size| vec![1_u8; size]), requested, |_| "next".into());
        (items.len(), !token.is_empty())
    };
    assert_eq!((page(&[1, 1], 2), page(&[1, 1, 1], 2)), ((2, false), (2, true)));
    assert_eq!((page(&[1 << 20; 5], 0), page(&[MAX_BYTES + 1, 1], 0)), ((2, true), (1, true)));
}
