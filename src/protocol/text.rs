//! Text as people's editors save it: UTF-8 or UTF-16, with or without a byte-order mark.

use std::io::{self, BufRead, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Gives UTF-8 with no mark. Bytes that are not valid pass through, for the caller to refuse.
pub(crate) fn reader<'a>(mut input: impl BufRead + 'a) -> io::Result<Box<dyn BufRead + 'a>> {
    // Each of our formats starts with an ASCII character, so a zero byte gives away unmarked UTF-16.
    let mark: &[u8] = match input.fill_buf()? {
        [0xef, 0xbb, 0xbf, ..] => {
            input.consume(3);
            return Ok(Box::new(input));
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => b"",
        [1..=127, 0, ..] => b"\xff\xfe",
        [0, 1..=127, ..] => b"\xfe\xff",
        _ => return Ok(Box::new(input)),
    };
    Ok(Box::new(io::BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(mark.chain(input)))))
}

pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let mut decoded = vec![];
    reader(bytes).and_then(|mut reader| reader.read_to_end(&mut decoded)).map_err(|error| error.to_string())?;
    String::from_utf8(decoded).map_err(|error| {
        let line =
            error.as_bytes()[..error.utf8_error().valid_up_to()].iter().filter(|byte| **byte == b'\n').count() + 1;
        format!("line {line} is not UTF-8; save the file as UTF-8 or UTF-16")
    })
}
