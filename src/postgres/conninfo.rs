//! Splits a connection string into its options, by libpq's grammar for URLs and for `keyword=value`.
//! No error quotes anything that may be part of a password.

use std::collections::BTreeMap;

use itertools::Itertools;
use percent_encoding::percent_decode_str;

use super::keywords;

pub(super) type Options = BTreeMap<String, String>;

const FORM: &str = "the database URL is not of the form postgres://USER:PASSWORD@HOST:PORT[,HOST:PORT]/DATABASE[?OPTIONS], \
                    or `host=HOST dbname=DATABASE`";
const UNESCAPED: &str = "the database URL is ambiguous; in a user or a password, write @ as %40, / as %2F and % as %25";

/// Of two options with one name, the later counts.
pub(super) fn parse(text: &str) -> Result<Options, String> {
    match ["postgres://", "postgresql://"].into_iter().find_map(|scheme| text.strip_prefix(scheme)) {
        Some(rest) => from_url(rest),
        None if text.is_empty() => Err(FORM.into()),
        None => from_keywords(text),
    }
}

fn decode(text: &str) -> Result<String, String> {
    let is_escape = |rest: &str| rest.get(..2).is_some_and(|hex| hex.bytes().all(|digit| digit.is_ascii_hexdigit()));
    let decoded = percent_decode_str(text).decode_utf8().ok().filter(|decoded| !decoded.contains('\0'));
    decoded.filter(|_| text.split('%').skip(1).all(is_escape)).map(Into::into).ok_or_else(|| UNESCAPED.into())
}

/// An IPv6 address is in brackets.
fn host_and_port(text: &str) -> Result<(&str, &str), String> {
    let Some(bracketed) = text.strip_prefix('[') else { return Ok(text.split_once(':').unwrap_or((text, ""))) };
    match bracketed.split_once(']') {
        Some((host, "")) => Ok((host, "")),
        Some((host, port)) if port.starts_with(':') => Ok((host, &port[1..])),
        _ => Err(FORM.into()),
    }
}

fn from_url(text: &str) -> Result<Options, String> {
    let credentials_end = text.find(['@', '/']).filter(|at| text[*at..].starts_with('@'));
    let (credentials, rest) = credentials_end.map_or(("", text), |at| (&text[..at], &text[at + 1..]));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    // Either way, part of a password would be taken for a host and shown in errors.
    if servers.contains('@')
        || (database.contains('@')
            && (credentials.contains(':') || (credentials_end.is_none() && servers.contains(':'))))
    {
        return Err(UNESCAPED.into());
    }
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        servers.split(',').map(host_and_port).process_results(|servers| servers.unzip())?;

    let mut options = Options::new();
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    for (name, value) in
        [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)]
    {
        if !value.is_empty() {
            set(&mut options, name, &decode(value)?, true)?;
        }
    }
    for pair in query.split_terminator('&') {
        let (name, value) = pair.split_once('=').ok_or(FORM)?;
        match (&*decode(name)?, &*decode(value)?) {
            ("ssl", "true") => set(&mut options, "sslmode", "require", true)?,
            (name, value) => set(&mut options, name, value, !query.contains('@'))?,
        }
    }
    Ok(options)
}

fn from_keywords(text: &str) -> Result<Options, String> {
    let mut options = Options::new();
    let mut rest = text.trim_start();
    let mut follows_bare_password = false;
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=').ok_or(FORM)?;
        let (name, after) = (name.trim_end(), after.trim_start());
        let is_quoted = after.starts_with('\'');
        let mut chars = after[usize::from(is_quoted)..].chars();
        let mut value = String::new();
        loop {
            match chars.next() {
                None if is_quoted => return Err("the database URL has a quote that is never closed".into()),
                None => break,
                Some('\'') if is_quoted => break,
                Some(space) if space.is_ascii_whitespace() && !is_quoted => break,
                Some('\\') => value.extend(chars.next()),
                Some(other) => value.push(other),
            }
        }
        set(&mut options, name, &value, !follows_bare_password)?;
        follows_bare_password = name == "password" && !is_quoted;
        rest = chars.as_str().trim_start();
    }
    Ok(options)
}

fn set(options: &mut Options, name: &str, value: &str, may_be_shown: bool) -> Result<(), String> {
    let (name, value) = match name {
        "requiressl" => ("sslmode", if value.starts_with('1') { "require" } else { "prefer" }),
        // The spelling of tokio-postgres, which the first release took.
        "keepalives_retries" => ("keepalives_count", value),
        _ => (name, value),
    };
    if keywords::is_known(name) {
        options.insert(name.into(), value.into());
        return Ok(());
    }
    let is_word = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter));
    Err(match (is_word, may_be_shown) {
        (true, true) => format!("the database URL has an option {name}, which libpq does not know"),
        (true, false) => "the database URL has an unknown option, or a password that needs quoting or escaping".into(),
        (false, _) => FORM.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_the_same_options() {
        for (url, keywords) in [
            ("postgres://u:p?w@h/d?ssl=true", "user=u password=p?w host=h dbname=d requiressl=1"),
            ("postgresql://h?sslmode=disable&ssl%6dode=requir%65", "host = h\tsslmode='require'"),
            ("postgres://a:1,[::1],c:3/x?dbname=y", "host=a,::1,c port=1,,3 dbname=y"),
            ("postgres://h:1/?port=2&user=me@home", "host=h port=2 user=me@home"),
            ("postgres://:a%20%27b@%2Ftmp", r"password='a \'b' host=/tmp"),
        ] {
            assert_eq!(parse(url).unwrap(), parse(keywords).unwrap(), "{url}");
        }
    }

    #[test]
    fn a_mistake_is_named_unless_it_may_be_part_of_a_password() {
        assert!(parse("postgres://h/d?sslmod=require").unwrap_err().contains("option sslmod,"));
        for text in [
            "hunter2",
            "host=h password='hunter2",
            "host=h password=a hunter2=b",
            "postgres://u:a@hunter2@h/d",
            "postgres://u:1/hunter2@h/d",
            "postgres://u:a@hunter2/b@h/d",
            "postgres://u:1/?hunter2=b@h/d",
            "postgres://u:%hunter2@h/d",
            "mysql://u:hunter2@h/d?a=b",
        ] {
            assert!(!parse(text).unwrap_err().contains("hunter2"), "{text}");
        }
    }
}
