//! Tells a ringway server's own answer from that of something in between, such as a load balancer.
//! A call carries a random id, and the server sends it back together with the status that it chose.

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

pub(super) const CALL: HeaderName = HeaderName::from_static("ringway-call");
pub(super) const ANSWER: HeaderName = HeaderName::from_static("ringway-answer");

#[derive(Clone, Copy)]
pub(super) struct CallId(pub u64);

#[derive(Debug, PartialEq)]
pub(super) enum Echo {
    Matches,
    /// The answer is not from ringway, or is from a process of protocol 1.
    Absent,
    /// The answer is to another call, or its status was changed on the way.
    Wrong,
}

impl CallId {
    pub fn random() -> Self {
        Self(fastrand::u64(..))
    }

    pub fn of(request: &HeaderMap) -> Option<Self> {
        request.get(CALL)?.to_str().ok()?.parse().ok().map(Self)
    }

    /// For a request that is turned away before hyper has seen it.
    pub fn in_raw_head(head: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(head);
        let mut headers = text.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.split_once(':'));
        headers.find(|(name, _)| name.eq_ignore_ascii_case(CALL.as_str()))?.1.trim().parse().ok().map(Self)
    }

    pub fn echo(self, status: StatusCode) -> String {
        format!("{} {}", self.0, status.as_str())
    }

    pub fn sign<B>(self, response: &mut Response<B>) {
        let echo = HeaderValue::try_from(self.echo(response.status()));
        response.headers_mut().extend(echo.ok().map(|echo| (ANSWER, echo)));
    }

    pub fn check<B>(self, response: &Response<B>) -> Echo {
        match response.headers().get(ANSWER) {
            None => Echo::Absent,
            Some(echo) if *echo == self.echo(response.status()) => Echo::Matches,
            Some(_) => Echo::Wrong,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_holds_for_one_call_and_one_status() {
        let mut response = Response::new(());
        assert_eq!(CallId(7).check(&response), Echo::Absent);
        CallId::in_raw_head(b"POST / HTTP/1.1\r\nRingway-Call: 7\r\n\r\n").unwrap().sign(&mut response);
        assert_eq!([7, 8].map(|id| CallId(id).check(&response)), [Echo::Matches, Echo::Wrong]);
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        assert_eq!(CallId(7).check(&response), Echo::Wrong);
    }
}
