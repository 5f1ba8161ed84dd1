//! Every keyword of libpq 18, its variable, and whether ringway can do what it asks.

use super::conninfo::Options;

#[derive(Clone, Copy)]
enum Support {
    Any,
    /// Any other value is refused. An empty one asks for nothing.
    Only(&'static [&'static str]),
}

use Support::{Any, Only};

const NONE: Support = Only(&[]);
const FLAG: Support = Only(&["0", "1"]);

const KEYWORDS: [(&str, &str, Support); 50] = [
    ("host", "PGHOST", Any),
    ("hostaddr", "PGHOSTADDR", Any),
    ("port", "PGPORT", Any),
    ("dbname", "PGDATABASE", Any),
    ("user", "PGUSER", Any),
    ("password", "PGPASSWORD", Any),
    ("passfile", "PGPASSFILE", Any),
    ("options", "PGOPTIONS", Any),
    ("application_name", "PGAPPNAME", Any),
    ("fallback_application_name", "", Any),
    ("connect_timeout", "PGCONNECT_TIMEOUT", Any),
    ("keepalives", "", Any),
    ("keepalives_idle", "", Any),
    ("keepalives_interval", "", Any),
    ("keepalives_count", "", Any),
    ("tcp_user_timeout", "", Any),
    ("target_session_attrs", "PGTARGETSESSIONATTRS", Only(&["any", "primary", "read-write"])),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS", Only(&["disable", "random"])),
    ("channel_binding", "PGCHANNELBINDING", Only(&["disable", "prefer", "require"])),
    ("client_encoding", "PGCLIENTENCODING", Only(&["UTF8", "UTF-8", "UNICODE", "auto"])),
    ("sslmode", "PGSSLMODE", Any),
    ("sslnegotiation", "PGSSLNEGOTIATION", Only(&["postgres", "direct"])),
    ("sslrootcert", "PGSSLROOTCERT", Any),
    ("sslcert", "PGSSLCERT", Any),
    ("sslkey", "PGSSLKEY", Any),
    ("sslcertmode", "PGSSLCERTMODE", Only(&["allow", "disable"])),
    ("sslsni", "PGSSLSNI", FLAG),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", Only(&["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"])),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", Only(&["TLSv1.2", "TLSv1.3"])),
    // Servers no longer compress.
    ("sslcompression", "PGSSLCOMPRESSION", FLAG),
    ("sslpassword", "", NONE),
    ("sslcrl", "PGSSLCRL", NONE),
    ("sslcrldir", "PGSSLCRLDIR", NONE),
    ("sslkeylogfile", "", NONE),
    ("min_protocol_version", "PGMINPROTOCOLVERSION", Only(&["3.0"])),
    ("max_protocol_version", "PGMAXPROTOCOLVERSION", Only(&["3.0", "3.2", "latest"])),
    ("replication", "", Only(&["0", "false", "off", "no"])),
    ("require_auth", "PGREQUIREAUTH", NONE),
    ("requirepeer", "PGREQUIREPEER", NONE),
    ("service", "PGSERVICE", NONE),
    ("gssencmode", "PGGSSENCMODE", Only(&["disable", "prefer"])),
    ("gssdelegation", "PGGSSDELEGATION", Only(&["0"])),
    ("krbsrvname", "PGKRBSRVNAME", Only(&["postgres"])),
    ("gsslib", "PGGSSLIB", NONE),
    ("scram_client_key", "", NONE),
    ("scram_server_key", "", NONE),
    ("oauth_issuer", "", NONE),
    ("oauth_client_id", "", NONE),
    ("oauth_client_secret", "", NONE),
    ("oauth_scope", "", NONE),
];

pub(super) fn is_known(name: &str) -> bool {
    KEYWORDS.iter().any(|(keyword, ..)| *keyword == name)
}

/// Adds what the variables say, and drops what is empty. A value that is one of a few gets its usual spelling.
pub(super) fn complete(mut given: Options, variable: &dyn Fn(&str) -> Option<String>) -> Result<Options, String> {
    let mut options = Options::new();
    for (keyword, name, support) in KEYWORDS {
        let value = given.remove(keyword).or_else(|| Some(name).filter(|name| !name.is_empty()).and_then(variable));
        // An empty sslmode is a mistake, which must not weaken the connection.
        let Some(value) = value.filter(|value| !value.is_empty() || keyword == "sslmode") else { continue };
        let Only(supported) = support else {
            options.insert(keyword.into(), value);
            continue;
        };
        let Some(usual) = supported.iter().find(|usual| usual.eq_ignore_ascii_case(&value)) else {
            let or_variable = if name.is_empty() { String::new() } else { format!(" (or {name})") };
            let instead =
                if supported.is_empty() { "leave it out".into() } else { format!("it takes {}", supported.join(", ")) };
            return Err(format!("ringway cannot do what {keyword}{or_variable} asks for; {instead}"));
        };
        options.insert(keyword.into(), (*usual).into());
    }
    if variable("PGREQUIRESSL").is_some_and(|flag| flag.starts_with('1')) {
        options.entry("sslmode".into()).or_insert("require".into());
    }
    Ok(options)
}
