//! Finds a password in a file such as `~/.pgpass`. It is read for each connection, so it may change.

use std::{os::unix::fs::PermissionsExt, path::Path};

/// A backslash makes the next character plain, so an escaped `*` is no wildcard.
fn fields(line: &str) -> Vec<(String, bool)> {
    let mut fields = vec![(String::new(), false)];
    let mut chars = line.chars();
    while let Some(next) = chars.next() {
        let (text, is_escaped) = fields.last_mut().expect("it starts with one");
        match next {
            '\\' => {
                text.push(chars.next().unwrap_or('\\'));
                *is_escaped = true;
            }
            ':' => fields.push(Default::default()),
            other => text.push(other),
        }
    }
    fields
}

fn find(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).map(fields).find_map(|fields| {
        let fits = fields
            .iter()
            .zip(wanted)
            .all(|((text, is_escaped), wanted)| text == wanted || (text == "*" && !is_escaped));
        fields.into_iter().nth(4).filter(|_| fits).map(|(password, _)| password)
    })
}

/// `wanted` is the host, the port, the database and the user. The error says why the file has no password.
pub(super) fn password(file: &Path, wanted: [&str; 4]) -> Result<String, String> {
    let shown = file.display();
    let unreadable = |error: &dyn std::fmt::Display| format!("cannot read {shown}: {error}");
    if std::fs::metadata(file).map_err(|error| unreadable(&error))?.permissions().mode() & 0o077 != 0 {
        return Err(format!("{shown} is ignored while others may read it; chmod it to 600"));
    }
    let bytes = std::fs::read(file).map_err(|error| unreadable(&error))?;
    let text = crate::protocol::text::decode(&bytes).map_err(|error| unreadable(&error))?;
    find(&text, wanted).ok_or_else(|| format!("{shown} has no line for {}", wanted.join(":")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_that_fits_counts() {
        let text = "#*:*:*:*:no\r\n\\*:*:*:*:no\r\nh:1:d\r\n\\:\\:1:*:d:u:a\\:b\\\\:more\r\n*:*:*:u:any\r\n";
        assert_eq!(find(text, ["::1", "1", "d", "u"]).unwrap(), r"a:b\");
        assert_eq!(find(text, ["h", "1", "d", "u"]).unwrap(), "any");
        assert_eq!(find(text, ["h", "1", "d", "v"]), None);
    }
}
