//! A blocking client that sends paths exactly as they are given.

use std::time::Duration;

use serde_json::Value;

pub fn encode(text: &str) -> String {
    percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string()
}

#[derive(Clone)]
pub struct Http {
    agent: ureq::Agent,
    pub base: String,
    headers: Vec<(String, String)>,
}

pub struct Reply {
    /// 0 if there was no answer.
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: Vec<u8>,
}

impl std::fmt::Debug for Reply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.status, self.text().chars().take(1500).collect::<String>())
    }
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Option<String> {
        self.headers.get(name).map(|value| value.to_str().unwrap().to_owned())
    }

    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    /// Checks that this is the error document, and gives its message.
    #[track_caller]
    pub fn fails(&self, status: u16, code: &str) -> String {
        assert_eq!((self.status, self.json()["code"].as_str()), (status, Some(code)), "{self:?}");
        self.json()["message"].as_str().unwrap().to_owned()
    }
}

impl Http {
    pub fn new(base: &str) -> Self {
        Self::within(base, Duration::from_secs(60))
    }

    pub fn within(base: &str, timeout: Duration) -> Self {
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0)
            .allow_non_standard_methods(true);
        let config = config
            .max_idle_age(Duration::from_secs(1))
            .timeout_connect(Some(timeout))
            .timeout_recv_response(Some(timeout));
        Self { agent: config.build().into(), base: base.into(), headers: vec![] }
    }

    pub fn with_own_connections(&self) -> Self {
        Self { agent: self.agent.config().clone().into(), ..self.clone() }
    }

    pub fn with(&self, name: &str, value: &str) -> Self {
        Self { headers: [&self.headers[..], &[(name.into(), value.into())]].concat(), ..self.clone() }
    }

    pub fn bearing(&self, token: &str) -> Self {
        self.with("authorization", &format!("Bearer {token}"))
    }

    pub fn send(&self, method: &str, path: &str, body: impl AsRef<[u8]>) -> Reply {
        let request = self
            .headers
            .iter()
            .fold(http::Request::builder(), |request, (name, value)| request.header(name, value.as_bytes()));
        let (request, body) = (request.method(method).uri(format!("{}{path}", self.base)), body.as_ref());
        let sent = if body.is_empty() && !["PUT", "POST", "PATCH"].contains(&method) {
            self.agent.run(request.body(()).unwrap())
        } else {
            self.agent.run(request.body(body).unwrap())
        };
        let read = sent.and_then(|mut response| {
            let body = response.body_mut().with_config().limit(1 << 30).read_to_vec()?;
            Ok(Reply { status: response.status().as_u16(), headers: response.headers().clone(), body })
        });
        read.unwrap_or_else(|error| Reply { status: 0, headers: Default::default(), body: error.to_string().into() })
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, "")
    }

    pub fn put(&self, path: &str, body: impl AsRef<[u8]>) -> Reply {
        self.send("PUT", path, body)
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body.to_string())
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, "")
    }
}
