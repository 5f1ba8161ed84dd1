//! Finds the data and the end of an answer's body, in whatever pieces it arrives.

use bytes::{Buf, Bytes, BytesMut};

const MAX_LINE_BYTES: usize = 16 << 10;

/// What comes next on the connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Framing {
    /// `Length(0)` is the end of any body.
    Length(u64),
    UntilClose,
    ChunkSize,
    ChunkData(u64),
    ChunkEnd,
    Trailers,
}

impl Framing {
    pub fn is_done(self) -> bool {
        self == Self::Length(0)
    }

    /// The next data in `input`, or `None` if the body is done or needs more.
    pub fn take(&mut self, input: &mut BytesMut) -> Result<Option<Bytes>, &'static str> {
        const BAD: &str = "its answer has a bad chunk";
        while !input.is_empty() && !self.is_done() {
            let mut data = |left: u64| input.split_to(left.min(input.len() as u64) as usize).freeze();
            let (next, data) = match *self {
                Self::UntilClose => (Self::UntilClose, data(u64::MAX)),
                Self::Length(left) => {
                    let data = data(left);
                    (Self::Length(left - data.len() as u64), data)
                }
                Self::ChunkData(left) => match data(left) {
                    data if data.len() as u64 == left => (Self::ChunkEnd, data),
                    data => (Self::ChunkData(left - data.len() as u64), data),
                },
                Self::ChunkSize | Self::ChunkEnd | Self::Trailers => {
                    let Some(end) = memchr::memchr(b'\n', input) else {
                        return if input.len() > MAX_LINE_BYTES { Err(BAD) } else { Ok(None) };
                    };
                    *self = match (*self, &input[..=end]) {
                        (Self::ChunkEnd, b"\r\n") => Self::ChunkSize,
                        (Self::Trailers, b"\r\n") => Self::Length(0),
                        (Self::Trailers, _) => Self::Trailers,
                        (Self::ChunkSize, line) if line[0].is_ascii_hexdigit() => {
                            match httparse::parse_chunk_size(line) {
                                Ok(httparse::Status::Complete((_, 0))) => Self::Trailers,
                                Ok(httparse::Status::Complete((_, size))) => Self::ChunkData(size),
                                _ => return Err(BAD),
                            }
                        }
                        _ => return Err(BAD),
                    };
                    input.advance(end + 1);
                    continue;
                }
            };
            *self = next;
            return Ok(Some(data));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #[test]
            fn chunks_decode_however_they_are_cut(
                chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..6), piece in 1..30usize
            ) {
                let encoded = chunks.iter().flat_map(|chunk| [format!("{:X};x=1\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
                let wire: Vec<u8> = encoded.chain(*b"0\r\ntrailer: 1\r\n\r\nNEXT").collect();
    let mut framing = Framing::ChunkSize;
    let mut input = BytesMut::new();
    let mut body = vec![];
                for piece in wire.chunks(piece) {
                    input.extend_from_slice(piece);
                    while let Some(data) = framing.take(&mut input).unwrap() {
                        body.extend(data);
                    }
                }
                prop_assert_eq!((body, framing.is_done(), &input[..]), (chunks.concat(), true, &b"NEXT"[..]));
            }
        }
}
