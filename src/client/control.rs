//! Calls on control that both followers and commands make.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Method, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    placement::Ring,
    protocol::{
        ApiError, Code,
        cluster::{HeldRing, Poll},
    },
    transport::{
        credentials::Credentials,
        endpoints::{Call, Endpoints},
    },
};

pub(crate) fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl From<&Ring> for HeldRing {
    fn from(ring: &Ring) -> Self {
        Self { id: ring.id().to_owned(), version: ring.version(), digest: ring.digest() }
    }
}

/// Control, as it concerns one ring.
pub(crate) struct ControlClient {
    pub endpoints: Endpoints,
    pub ring: String,
}

impl ControlClient {
    pub fn new(urls: &[String], ring: &str, credentials: &Arc<Credentials>) -> Self {
        Self { endpoints: Endpoints::new(urls, credentials), ring: ring.to_owned() }
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/v1/rings/{}{rest}", segment(&self.ring))
    }

    /// The deltas that follow what is held, if there are any.
    pub async fn poll(&self, poll: &Poll) -> Result<Option<Bytes>, ApiError> {
        let allowance = if poll.held.is_none() || poll.whole { 10_000 } else { 1500 };
        let call = Call::post(self.path("/poll"))
            .json(poll)
            .repeatable()
            .timeout(Duration::from_millis(u64::from(poll.wait_ms) + allowance));
        let response = self.endpoints.send(&call).await?;
        Ok((response.status() != StatusCode::NO_CONTENT).then(|| response.into_body()))
    }

    pub async fn latest(&self, held: Option<&Ring>) -> Result<Ring, ApiError> {
        match (self.poll(&Poll { held: held.map(Into::into), ..Poll::default() }).await?, held) {
            (None, Some(held)) => Ok(held.clone()),
            (deltas, _) => {
                Ring::replay(held, &deltas.unwrap_or_default()).map_err(|error| Code::Other.because(error.to_string()))
            }
        }
    }

    pub async fn evict(&self, proxy: &str) -> Result<(), ApiError> {
        let call = Call::new(Method::DELETE, self.path(&format!("/proxies/{}", segment(proxy))))
            .timeout(Duration::from_secs(2));
        self.endpoints.send(&call).await.map(drop)
    }
}
