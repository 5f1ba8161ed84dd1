//! Writes a request's head for the next hop, and reads the answer's. Neither passes on a header
//! that concerns only one connection, and the body's length is always stated by us.

use std::mem::MaybeUninit;

use bytes::{BufMut, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header, request::Parts};

use super::framing::Framing;

const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
const VIA: &str = "1.1 ringway";

pub(crate) struct Hop<'a> {
    pub client: &'a str,
    pub tls: bool,
    pub authorization_is_ours: bool,
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "proxy-authenticate"
            | "proxy-authorization"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    )
}

fn lists(value: &[u8], token: &str) -> bool {
    value.split(|byte| *byte == b',').any(|listed| listed.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
}

fn put(out: &mut BytesMut, pieces: &[&[u8]]) {
    pieces.iter().for_each(|piece| out.put_slice(piece));
}

/// `length` is the body's, or `None` to send it in chunks.
pub(crate) fn write_request(out: &mut BytesMut, head: &Parts, hop: &Hop<'_>, host: &HeaderValue, length: Option<u64>) {
    let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
    let host = head.headers.get(header::HOST).unwrap_or(host);
    put(
        out,
        &[head.method.as_str().as_bytes(), b" ", target.as_bytes(), b" HTTP/1.1\r\nhost: ", host.as_bytes(), b"\r\n"],
    );
    let connection = head.headers.get_all(header::CONNECTION);
    let mut announced = false;
    let mut extended = false;
    for (name, value) in &head.headers {
        match name.as_str() {
            "host" | "expect" | "x-forwarded-proto" => {}
            "content-length" => announced = true,
            "via" | "x-forwarded-for" => extended = true,
            "authorization" if hop.authorization_is_ours => {}
            _ if is_hop_by_hop(name) || connection.iter().any(|value| lists(value.as_bytes(), name.as_str())) => {}
            text => put(out, &[text.as_bytes(), b": ", value.as_bytes(), b"\r\n"]),
        }
    }
    let via = if head.version == http::Version::HTTP_10 { "1.0 ringway" } else { VIA };
    for (name, ours) in [("via", via), ("x-forwarded-for", hop.client)] {
        put(out, &[name.as_bytes(), b": "]);
        if extended {
            head.headers.get_all(name).iter().for_each(|earlier| put(out, &[earlier.as_bytes(), b", "]));
        }
        put(out, &[ours.as_bytes(), b"\r\n"]);
    }
    let scheme = head
        .headers
        .get("x-forwarded-proto")
        .map_or(if hop.tls { &b"https"[..] } else { b"http" }, HeaderValue::as_bytes);
    put(out, &[b"x-forwarded-proto: ", scheme, b"\r\n"]);
    match length {
        Some(0) if !announced => {}
        Some(length) => put(out, &[b"content-length: ", length.to_string().as_bytes(), b"\r\n"]),
        None => out.put_slice(b"transfer-encoding: chunked\r\n"),
    }
    out.put_slice(b"\r\n");
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub status: StatusCode,
    pub framing: Framing,
    pub keep_alive: bool,
}

/// Takes the final head from the front of `input`, if all of it is there, and only then replaces `headers`.
pub(crate) fn read_answer(
    input: &mut BytesMut,
    method: &Method,
    headers: &mut HeaderMap,
) -> Result<Option<Answer>, &'static str> {
    loop {
        let Some(length) = head_length(input)? else { return Ok(None) };
        let head = input.split_to(length).freeze();
        let mut slots = [const { MaybeUninit::uninit() }; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut []);
        let complete = httparse::ParserConfig::default()
            .parse_response_with_uninit_headers(&mut parsed, &head, &mut slots)
            .is_ok_and(|done| done == httparse::Status::Complete(length));
        let status = parsed
            .code
            .filter(|code| complete && *code != 101)
            .and_then(|code| StatusCode::from_u16(code).ok())
            .ok_or("its answer is not HTTP/1.1")?;
        if status.is_informational() {
            continue;
        }

        headers.clear();
        let mut announced = None;
        let mut chunked = false;
        let mut keep_alive = parsed.version == Some(1);
        let mut names_others = false;
        for field in &*parsed.headers {
            let name = HeaderName::from_bytes(field.name.as_bytes()).map_err(|_| "its answer has a bad header")?;
            if name == header::CONTENT_LENGTH {
                let length = str::from_utf8(field.value)
                    .ok()
                    .filter(|digits| !digits.starts_with('+'))
                    .and_then(|digits| digits.parse::<u64>().ok());
                match (announced, length) {
                    (None, Some(length)) if length < 1 << 62 => announced = Some(length),
                    (Some(_), _) if length == announced => continue,
                    _ => return Err("its answer has a bad Content-Length"),
                }
            } else if name == header::CONNECTION && !field.value.eq_ignore_ascii_case(b"keep-alive") {
                (keep_alive, names_others) = (keep_alive && !lists(field.value, "close"), true);
            } else if name == header::TRANSFER_ENCODING {
                chunked = Some(true)
                    .filter(|_| !chunked && field.value.eq_ignore_ascii_case(b"chunked"))
                    .ok_or("its answer has a transfer coding other than chunked")?;
            }
            if !is_hop_by_hop(&name) {
                headers.append(
                    name,
                    HeaderValue::from_maybe_shared(head.slice_ref(field.value))
                        .map_err(|_| "its answer has a bad header")?,
                );
            }
        }
        for field in parsed.headers.iter().filter(|field| names_others && field.name.eq_ignore_ascii_case("connection"))
        {
            str::from_utf8(field.value).unwrap_or_default().split(',').for_each(|name| _ = headers.remove(name.trim()));
        }
        if chunked {
            headers.remove(header::CONTENT_LENGTH);
        }
        headers.append(header::VIA, const { HeaderValue::from_static(VIA) });

        let framing = match announced {
            _ if method == Method::HEAD || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) => {
                Framing::Length(0)
            }
            _ if chunked => Framing::ChunkSize,
            Some(length) => Framing::Length(length),
            None => Framing::UntilClose,
        };
        return Ok(Some(Answer {
            status,
            keep_alive: keep_alive && framing != Framing::UntilClose && !(chunked && announced.is_some()),
            framing,
        }));
    }
}

fn head_length(input: &[u8]) -> Result<Option<usize>, &'static str> {
    let blank_line = memchr::memchr_iter(b'\n', input).find_map(|at| match input[at + 1..] {
        [b'\r', b'\n', ..] => Some(at + 3),
        [b'\n', ..] => Some(at + 2),
        _ => None,
    });
    if blank_line.unwrap_or(input.len()) > MAX_HEAD_BYTES {
        Err("the head of its answer is too large")
    } else {
        Ok(blank_line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_loses_its_hop_headers_and_gains_ours() {
        let request = http::Request::put("/a/../b%2f?x")
            .header("connection", "X-Secret, content-length")
            .header("x-secret", "1")
            .header("te", "trailers");
        let request = request
            .header("authorization", "Bearer ours")
            .header("x-forwarded-for", "10.0.0.1")
            .header("content-length", "3")
            .header("x-kept", "1");
        let mut out = BytesMut::new();
        let hop = Hop { client: "10.0.0.2", tls: false, authorization_is_ours: true };
        write_request(
            &mut out,
            &request.body(()).unwrap().into_parts().0,
            &hop,
            &HeaderValue::from_static("h"),
            Some(3),
        );
        let expected = "PUT /a/../b%2f?x HTTP/1.1|host: h|x-kept: 1|via: 1.1 ringway|x-forwarded-for: 10.0.0.1, \
                        10.0.0.2|x-forwarded-proto: http|content-length: 3||";
        assert_eq!(out, expected.replace('|', "\r\n"));
    }

    #[test]
    fn an_answer_is_framed_as_rfc_9112_says() {
        let read = |text: &str| {
            let mut headers = HeaderMap::new();
            let answer = read_answer(&mut text.replace('|', "\r\n").as_str().into(), &Method::GET, &mut headers);
            answer.map(|answer| answer.map(|answer| (answer.framing, answer.keep_alive, headers.len())))
        };
        assert_eq!(
            read("HTTP/1.1 100 Continue||HTTP/1.1 200 OK|content-length: 5||"),
            Ok(Some((Framing::Length(5), true, 2)))
        );
        assert_eq!(
            read("HTTP/1.1 200 OK|content-length: 5|transfer-encoding: chunked||"),
            Ok(Some((Framing::ChunkSize, false, 1)))
        );
        assert_eq!(
            read("HTTP/1.1 204 OK|connection: close, x-hop|x-hop: 1||"),
            Ok(Some((Framing::Length(0), false, 1)))
        );
        assert_eq!(read("HTTP/1.0 200 OK||"), Ok(Some((Framing::UntilClose, false, 1))));
        assert_eq!(read("HTTP/1.1 200 OK|a: b|"), Ok(None));
        assert!(read("HTTP/1.1 200 OK|content-length: 5|content-length: 6||").is_err());
    }
}
