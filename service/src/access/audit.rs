//! One line in the log for each call that may change something, and for each that is turned away.

use std::net::SocketAddr;

use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use lamina_proto::Reason;
use tonic::{Code, Status, body::Body};

use super::{AUDIT_TARGET, Caller};

/// Any other method counts as a change, so a new one cannot be overlooked.
const READS: [&str; 6] = ["Get", "List", "Watch", "Read", "Stat", "ServerReflection"];
/// Callers choose methods and subjects.
const MAX_CHARS: usize = 300;

/// Writes its line when it is dropped, so a call that its client abandons has one too.
pub(super) struct Audit {
    method: String,
    peer: Option<SocketAddr>,
    caller: Option<Caller>,
    outcome: Option<Status>,
}

impl Audit {
    pub fn begin(path: &str, peer: Option<SocketAddr>) -> Self {
        let method = path.rsplit('/').next().unwrap_or_default().chars().take(MAX_CHARS).collect();
        Self { method, peer, caller: None, outcome: None }
    }

    pub fn by(&mut self, caller: &Caller) {
        self.caller = Some(caller.clone());
    }

    /// A call's status is in its headers if it failed at once, and else in its trailers.
    pub fn follow(mut self, response: Response<Body>) -> Response<Body> {
        self.note(response.headers());
        if self.outcome.is_some() {
            return response;
        }
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                frame.trailers_ref().inspect(|trailers| self.note(trailers));
                frame
            }))
        })
    }

    fn note(&mut self, headers: &HeaderMap) {
        self.outcome = Status::from_header_map(headers);
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        let reason = self.outcome.as_ref().and_then(Reason::of);
        let refused = matches!(reason, Some(Reason::Unauthenticated | Reason::AccessDenied));
        if !refused && READS.iter().any(|verb| self.method.starts_with(verb)) {
            return;
        }
        let outcome = match (reason, self.outcome.as_ref().map(Status::code)) {
            (Some(reason), _) => reason.token(),
            (None, Some(Code::Ok)) => "OK",
            (None, Some(_)) => "FAILED",
            (None, None) => "CANCELLED",
        };
        let caller = self.caller.as_ref();
        let subject = caller.and_then(|caller| caller.subject.get());
        tracing::info!(
            target: AUDIT_TARGET,
            method = self.method,
            identity = caller.map(|caller| &*caller.name),
            tenant = caller.map(|caller| caller.tenant.to_string()),
            subject = subject.map(|subject| subject.chars().take(MAX_CHARS).collect::<String>()),
            outcome,
            peer = self.peer.map(|peer| peer.to_string()),
        );
    }
}
