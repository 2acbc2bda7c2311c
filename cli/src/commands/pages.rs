//! Lists that come in pages, or from several hosts.

use anyhow::{Result, ensure};

/// Gathers every page of a list. `page` turns a token into the items and the next token.
pub async fn all_pages<T>(
    mut page: impl AsyncFnMut(String) -> Result<(Vec<T>, String)>,
) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new()).await?;
    while !token.is_empty() {
        let (more, next) = page(token).await?;
        items.extend(more);
        token = next;
    }
    Ok(items)
}

/// Fails, once the rest of an answer has been printed, if a gateway has left hosts out of it.
pub fn check_complete(mut unreachable: Vec<String>) -> Result<()> {
    unreachable.sort();
    unreachable.dedup();
    ensure!(
        unreachable.is_empty(),
        "these hosts did not answer, and are left out: {}",
        unreachable.join(", ")
    );
    Ok(())
}
