//! A small HTTP server, to stand for a user's own.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::spawn,
};

pub struct Asked<'a> {
    pub method: String,
    pub target: String,
    /// As they were sent, in lower case.
    pub headers: Vec<String>,
    pub body: &'a mut dyn Read,
}

impl Asked<'_> {
    pub fn text(&mut self) -> String {
        io::read_to_string(&mut self.body).unwrap_or_default()
    }
}

/// Answers for as long as it is kept.
pub struct StandIn {
    pub address: String,
    gone: Arc<AtomicBool>,
}

fn converse(stream: &TcpStream, answer: &dyn Fn(&mut Asked) -> (u16, Vec<u8>)) -> Option<()> {
    let mut input = BufReader::new(stream);
    loop {
        let lines: Vec<_> = input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let (mut first, headers) =
            (lines.first()?.split(' '), lines[1..].iter().map(|line| line.to_lowercase()).collect::<Vec<_>>());
        let length = headers.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
        let mut asked = Asked {
            method: first.next()?.into(),
            target: first.next()?.into(),
            headers,
            body: &mut input.by_ref().take(length),
        };
        let (status, body) = answer(&mut asked);
        asked.text();
        let head =
            format!("HTTP/1.1 {status} X\r\nconnection: x-hop\r\nx-hop: 1\r\ncontent-length: {}\r\n\r\n", body.len());
        (&*stream).write_all(&[head.as_bytes(), &body].concat()).ok()?;
    }
}

impl StandIn {
    pub fn new(address: &str, answer: impl Fn(&mut Asked) -> (u16, String) + Send + Sync + 'static) -> Self {
        Self::of_bytes(address, move |asked| {
            let (status, text) = answer(asked);
            (status, text.into())
        })
    }

    pub fn of_bytes(address: &str, answer: impl Fn(&mut Asked) -> (u16, Vec<u8>) + Send + Sync + 'static) -> Self {
        let (listener, answer, gone) =
            (TcpListener::bind(address).unwrap(), Arc::new(answer), Arc::<AtomicBool>::default());
        let server = Self { address: address.into(), gone: Arc::clone(&gone) };
        spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !gone.load(Relaxed)) {
                let answer = Arc::clone(&answer);
                spawn(move || converse(&stream, &*answer));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.gone.store(true, Relaxed);
        _ = TcpStream::connect(&self.address);
    }
}
