//! A response whose every read has a deadline.

use std::time::Duration;

use bytes::Bytes;
use reqwest::{
    Response, StatusCode, Url,
    header::{HeaderMap, HeaderName, LOCATION},
};
use tokio::time::timeout;

use super::{Error, Problem};

pub(super) struct Reply {
    response: Response,
    stall_timeout: Duration,
}

impl Reply {
    pub fn new(response: Response, stall_timeout: Duration) -> Self {
        Self { response, stall_timeout }
    }

    /// Where the reply came from, after any redirects.
    pub fn url(&self) -> &Url {
        self.response.url()
    }

    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    pub fn header(&self, name: HeaderName) -> Option<&str> {
        self.headers().get(name)?.to_str().ok()
    }

    pub fn location(&self) -> Result<Url, Error> {
        let location = self.header(LOCATION).and_then(|location| self.url().join(location).ok());
        location.ok_or_else(|| {
            Problem::Protocol(format!("{} came with no usable Location", self.status()))
                .at(self.url())
        })
    }

    pub async fn success(self) -> Result<Self, Error> {
        if self.status().is_success() { Ok(self) } else { Err(Error::of_reply(self).await) }
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        match timeout(self.stall_timeout, self.response.chunk()).await {
            Ok(read) => read.map_err(|error| Problem::of_transport(error).at(self.url())),
            Err(_) => Err(Problem::Stalled(self.stall_timeout).at(self.url())),
        }
    }

    /// The body, or as much of it as shows that it is longer than `limit`.
    pub async fn read_up_to(&mut self, limit: u64) -> Result<Bytes, Error> {
        let mut body = Vec::new();
        while body.len() as u64 <= limit
            && let Some(piece) = self.next().await?
        {
            body.extend_from_slice(&piece);
        }
        Ok(body.into())
    }
}
