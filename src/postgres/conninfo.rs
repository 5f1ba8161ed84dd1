//! Splits a connection string into its options, by libpq's grammar for URLs and for `keyword=value`.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Conninfo {
    /// A URL up to its query, if the string was one.
    base: Option<String>,
    /// Of two with one name, the later counts.
    pub options: BTreeMap<String, String>,
}

impl Conninfo {
    pub fn parse(text: &str) -> Option<Self> {
        match ["postgres://", "postgresql://"].into_iter().find_map(|scheme| text.strip_prefix(scheme)) {
            Some(rest) => Self::from_url(rest),
            None => Self::from_keywords(text),
        }
    }

    fn from_url(rest: &str) -> Option<Self> {
        // A password may hold a bare question mark.
        let hosts = rest.find(['@', '/']).filter(|at| rest[*at..].starts_with('@')).unwrap_or(0);
        let (base, query) =
            rest[hosts..].find('?').map_or((rest, ""), |at| (&rest[..hosts + at], &rest[hosts + at + 1..]));
        let mut found = Self { base: Some(format!("postgres://{base}")), ..Self::default() };
        let decode = |text| percent_decode_str(text).decode_utf8().ok();
        for pair in query.split_terminator('&') {
            let (name, value) = pair.split_once('=')?;
            match (&*decode(name)?, &*decode(value)?) {
                ("ssl", "true") => found.set("sslmode", "require"),
                (name, value) => found.set(name, value),
            }
        }
        Some(found)
    }

    fn from_keywords(text: &str) -> Option<Self> {
        let mut found = Self::default();
        let mut rest = text.trim_start();
        while !rest.is_empty() {
            let (name, after) = rest.split_once('=')?;
            let after = after.trim_start();
            let is_quoted = after.starts_with('\'');
            let mut chars = after[usize::from(is_quoted)..].chars();
            let mut value = String::new();
            loop {
                match chars.next() {
                    None if is_quoted => return None,
                    None => break,
                    Some('\'') if is_quoted => break,
                    Some(space) if space.is_ascii_whitespace() && !is_quoted => break,
                    Some('\\') => value.extend(chars.next()),
                    Some(other) => value.push(other),
                }
            }
            found.set(name.trim_end(), &value);
            rest = chars.as_str().trim_start();
        }
        Some(found)
    }

    fn set(&mut self, name: &str, value: &str) {
        let (name, value) = match name {
            "requiressl" => ("sslmode", if value.starts_with('1') { "require" } else { "prefer" }),
            _ => (name, value),
        };
        self.options.insert(name.into(), value.into());
    }

    /// The string again, for tokio-postgres.
    pub fn join(&self) -> String {
        let encode = |text| percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC);
        let options = self.options.iter();
        match &self.base {
            Some(base) => options
                .fold(format!("{base}?"), |url, (name, value)| format!("{url}{}={}&", encode(name), encode(value))),
            None => options
                .map(|(name, value)| format!("{name}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'")))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_option_is_found_however_it_is_written() {
        for text in [
            "postgres://u:p?w@h/d?sslmode=require",
            "postgresql://h?sslmode=disable&ssl%6dode=requir%65",
            "postgres://h/d?ssl=true",
            "host=h sslmode = require",
            "host=h\tsslmode='require'\npassword='a://b sslmode=disable \\''",
            "host=h requiressl=1",
        ] {
            let found = Conninfo::parse(text).unwrap();
            assert_eq!(found.options["sslmode"], "require", "{text}");
            assert_eq!(Conninfo::parse(&found.join()), Some(found));
        }
        for text in ["host", "host='h", "postgres://h?sslmode"] {
            assert_eq!(Conninfo::parse(text), None, "{text}");
        }
    }
}
