//! One object as a line of JSON: the format of `dump`, `load` and exports.

use std::borrow::Cow;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::{
    batch::Write,
    object::{self, Conditions, Row},
    topology::parse::suggest,
};
use crate::placement::Key;

const FORMAT: f64 = 1.0;
const FIELDS: [&str; 8] = ["v", "account", "bucket", "name", "etag", "modified", "doc", "doc_text"];

#[derive(Serialize)]
struct Written<'a> {
    v: u8,
    account: &'a str,
    bucket: &'a str,
    name: &'a str,
    etag: String,
    modified: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    doc: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    doc_text: Option<&'a str>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Given<'a> {
    v: Option<f64>,
    #[serde(borrow)]
    account: Cow<'a, str>,
    #[serde(borrow)]
    bucket: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    etag: Option<String>,
    modified: Option<Timestamp>,
    #[serde(borrow, default, deserialize_with = "even_null")]
    doc: Option<&'a RawValue>,
    doc_text: Option<String>,
}

/// `null` is a document like any other.
fn even_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<&'de RawValue>, D::Error> {
    <&RawValue>::deserialize(deserializer).map(Some)
}

pub(crate) fn write(Row { key, object }: &Row, out: &mut Vec<u8>) {
    let text = String::from_utf8_lossy(&object.doc);
    let doc = serde_json::from_str::<&RawValue>(&text)
        .ok()
        .filter(|raw| raw.get().len() == text.len() && !text.contains(['\n', '\r']));
    let line = Written {
        v: FORMAT as u8,
        account: key.account(),
        bucket: key.bucket(),
        name: key.name(),
        etag: object::quoted(&object.etag),
        modified: object.modified,
        doc,
        doc_text: doc.is_none().then_some(&text),
    };
    serde_json::to_writer(&mut *out, &line).expect("a line is plain data");
    out.push(b'\n');
}

pub(crate) fn parse(line: &[u8]) -> Result<Write, String> {
    let line = str::from_utf8(line).map_err(|error| format!("it is not UTF-8: {error}"))?;
    if !line.trim_start().starts_with('{') {
        return Err("it is not a JSON object".into());
    }
    let given: Given = serde_json::from_str(line).map_err(|error| describe(&error))?;
    if let Some(format) = given.v.filter(|format| *format != FORMAT) {
        return Err(format!("it has format {format}, and this release reads format {FORMAT}"));
    }
    let doc = match (given.doc, given.doc_text) {
        (Some(doc), None) => Bytes::copy_from_slice(doc.get().as_bytes()),
        (None, Some(text)) => text.into(),
        _ => return Err("it needs exactly one of doc and doc_text".into()),
    };
    object::check_doc(&doc).map_err(|error| error.message)?;
    if given.modified.is_some_and(|time| time < Timestamp::UNIX_EPOCH) {
        return Err("modified is before 1970, which HTTP dates here cannot show".into());
    }
    Ok(Write {
        key: Key::new(&given.account, &given.bucket, &given.name).map_err(|error| error.to_string())?,
        doc: Some(doc),
        etag: given.etag.map_or_else(|| Ok(object::new_etag()), |etag| object::parse_etag(&etag).map(str::to_owned))?,
        modified: given.modified,
        conditions: Conditions::default(),
        trace: String::new(),
    })
}

fn describe(error: &serde_json::Error) -> String {
    let text = error.to_string();
    match text.strip_prefix("unknown field `").and_then(|rest| rest.split_once("`, expected")) {
        Some((field, _)) => format!("unknown field {field:?}{}", suggest(field, &FIELDS)),
        None => text.replace(" at line 1 column ", " at column "),
    }
}

impl From<Row> for Write {
    fn from(Row { key, object }: Row) -> Self {
        Self {
            key,
            doc: Some(object.doc),
            etag: object.etag,
            modified: Some(object.modified),
            conditions: Conditions::default(),
            trace: String::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::object::Object;

    #[test]
    fn every_document_comes_back_byte_for_byte() {
        for doc in ["null", "1e400", " 1", "{\n}", "[1, 2]\r", r#"{"a":  "\ud800"}"#] {
            let object =
                Object { etag: "e".into(), modified: Timestamp::from_microsecond(1_234_567).unwrap(), doc: doc.into() };
            let row = Row { key: Key::new("a", "b", "c\n").unwrap(), object };
            let mut line = vec![];
            write(&row, &mut line);
            assert_eq!(line.iter().filter(|byte| b"\r\n".contains(byte)).count(), 1);
            assert_eq!(parse(&line), Ok(row.into()));
        }
    }

    #[test]
    fn a_bad_line_names_its_cause() {
        for (line, cause) in [
            (r#"{"account":"a","bucket":"b","nmae":"c","doc":1}"#, r#"did you mean "name""#),
            (r#"{"account":"a","bucket":"b","name":"c"}"#, "doc and doc_text"),
            (r#"{"account":"a","bucket":"b","name":"c","doc":1,"v":2}"#, "format 2"),
            (r#"{"account":"a","bucket":"b","name":"c","name":"d","doc":1}"#, "duplicate"),
            (r#"{"account":"a/","bucket":"b","name":"c","doc":1}"#, "account"),
            (r#"[1,"a","b","c"]"#, "not a JSON object"),
        ] {
            assert!(parse(line.as_bytes()).unwrap_err().contains(cause), "{line}");
        }
    }
}
