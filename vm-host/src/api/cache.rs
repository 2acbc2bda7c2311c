//! `CacheService`.

use lamina_blobstore::Scope;
use lamina_proto::{
    page,
    v1::{self, cache_service_server::CacheService},
};
use tonic::{Request, Response};

use super::{Api, Reply, open};
use crate::error::Error;

#[tonic::async_trait]
impl CacheService for Api {
    async fn list_blobs(
        &self,
        request: Request<v1::ListBlobsRequest>,
    ) -> Reply<v1::ListBlobsResponse> {
        let (tenant, v1::ListBlobsRequest { page_size, page_token }) = open(request);
        let scopes = [Scope::Shared, tenant.into()];
        let held = self.0.cache.list().await.map_err(Error::from)?;
        let key = |blob: &v1::CachedBlob| format!("{}/{}", blob.scope, blob.id);
        let visible = held.into_iter().filter(|status| scopes.contains(&status.blob.scope));
        let mut blobs: Vec<_> =
            visible.map(cached_blob).filter(|blob| key(blob) > page_token).collect();
        blobs.sort_by_cached_key(key);
        let (blobs, next_page_token) = page::take(blobs, page_size, key);
        Ok(Response::new(v1::ListBlobsResponse { blobs, next_page_token }))
    }
}

pub(crate) fn cached_blob(status: lamina_cache::Status) -> v1::CachedBlob {
    v1::CachedBlob {
        id: status.blob.id.to_string(),
        scope: status.blob.scope.to_string(),
        size_bytes: status.blob.size,
        present_bytes: status.present_bytes,
        fetch: if status.lazy { v1::FetchMode::Lazy } else { v1::FetchMode::Eager }.into(),
    }
}
