//! The paging rule that all lists share.

/// How many items to return for a request's `page_size`.
pub fn size(requested: u32) -> usize {
    match requested {
        0 => 100,
        size => size.min(1000) as usize,
    }
}

/// Takes one page of `items`, and the token for the next if any are left.
pub fn take<T>(
    items: impl IntoIterator<Item = T>,
    requested: u32,
    token_after: impl FnOnce(&T) -> String,
) -> (Vec<T>, String) {
    let mut items = items.into_iter();
    let page: Vec<T> = items.by_ref().take(size(requested)).collect();
    let token = items.next().and(page.last()).map(token_after).unwrap_or_default();
    (page, token)
}
