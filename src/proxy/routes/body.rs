//! The body of an answer: whole, streamed from a server, or from an admin route.

use axum::body::Body as AdminBody;
use bytes::Bytes;
use http::Response;
use http_body_util::{Either, Full};

use super::exchange::Download;

pub type Body = Either<Full<Bytes>, Either<Box<Download>, AdminBody>>;

pub fn whole(response: Response<Bytes>) -> Response<Body> {
    response.map(|bytes| Either::Left(Full::new(bytes)))
}
