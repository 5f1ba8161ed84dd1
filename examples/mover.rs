//! A webhook for an `http` ring whose servers each keep a table in their own PostgreSQL database.
//! The ring's `hash` is `md5` or `sha256`, and the table has a column `key` with the request's key.
//!
//! ```text
//! cargo run --example mover -- 127.0.0.1:7400 objects a=postgres://… b=postgres://…
//! ```

use std::{collections::HashMap, pin::pin, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use axum::{Json, Router, http::StatusCode, routing::post};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use ringway::placement::PointRange;
use serde::Deserialize;
use tokio_postgres::{Client, NoTls};

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
struct Call {
    action: String,
    ring_version: i64,
    hash: String,
    range: PointRange,
    from: Pnode,
    to: Pnode,
}

#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
struct Pnode {
    name: String,
}

type Answer = (StatusCode, String);

struct Mover {
    table: String,
    databases: HashMap<String, String>,
    running: Mutex<HashMap<Call, Shared<BoxFuture<'static, Answer>>>>,
}

impl Mover {
    async fn connect(&self, pnode: &Pnode) -> Result<Client> {
        let (client, link) =
            tokio_postgres::connect(self.databases.get(&pnode.name).context("unknown pnode")?, NoTls).await?;
        tokio::spawn(link);
        Ok(client)
    }

    /// Begins a transaction that may change the range. A call that arrives after a later one is refused.
    async fn begin(&self, pnode: &Pnode, call: &Call) -> Result<Client> {
        let (db, [first, last]) =
            (self.connect(pnode).await?, [call.range.start(), call.range.end()].map(|point| point.to_string()));
        db.batch_execute("BEGIN; LOCK ringway_calls").await?;
        let later = db
            .query(
                "SELECT FROM ringway_calls WHERE first <= $2 AND last >= $1 AND version > $3",
                &[&first, &last, &call.ring_version],
            )
            .await?;
        ensure!(later.is_empty(), "a later call has overtaken this one");
        db.execute("INSERT INTO ringway_calls VALUES ($1, $2, $3)", &[&first, &last, &call.ring_version]).await?;
        Ok(db)
    }

    async fn work(&self, call: &Call) -> Result<StatusCode> {
        let digest = match &*call.hash {
            "md5" => "md5(key)",
            "sha256" => "encode(sha256(convert_to(key, 'UTF8')), 'hex')",
            other => bail!("PostgreSQL cannot compute {other}"),
        };
        // COPY takes no parameters. A point always prints as 16 hex digits.
        let (table, range) = (&self.table, call.range);
        let rows = format!(
            r#"{table} t WHERE left({digest}, 16) COLLATE "C" BETWEEN '{}' AND '{}'"#,
            range.start(),
            range.end()
        );
        match &*call.action {
            "prepare" => {}
            "copy" => {
                let (source, target) = (self.connect(&call.from).await?, self.begin(&call.to, call).await?);
                target.batch_execute(&format!("DELETE FROM {rows}")).await?;
                let sink = pin!(target.copy_in(&format!("COPY {table} FROM STDIN")).await?);
                source.copy_out(&format!("COPY (SELECT * FROM {rows}) TO STDOUT")).await?.forward(sink).await?;
                target.batch_execute("COMMIT").await?;
            }
            "verify" => {
                let sum = format!(
                    "SELECT concat(count(*), ' ', sum(('x' || left(md5(t::text), 15))::bit(60)::bigint)) FROM {rows}"
                );
                let digest = async |pnode| {
                    anyhow::Ok(self.connect(pnode).await?.query_one(&sum, &[]).await?.get::<_, String>(0))
                };
                if digest(&call.from).await? != digest(&call.to).await? {
                    return Ok(StatusCode::CONFLICT);
                }
            }
            "abort" => self.begin(&call.to, call).await?.batch_execute(&format!("DELETE FROM {rows}; COMMIT")).await?,
            "purge" => {
                self.begin(&call.from, call).await?.batch_execute(&format!("DELETE FROM {rows}; COMMIT")).await?
            }
            other => bail!("unknown action {other:?}"),
        }
        Ok(StatusCode::OK)
    }

    /// Work that takes more than a moment answers 202, and the same call then finds it running.
    async fn answer(self: Arc<Self>, call: Call) -> Answer {
        let (mover, own) = (Arc::clone(&self), call.clone());
        let work = async move {
            mover.work(&own).await.map_or_else(
                |error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
                |status| (status, String::new()),
            )
        };
        let running = self.running.lock().entry(call.clone()).or_insert_with(|| work.boxed().shared()).clone();
        let Ok(Ok(answer)) = tokio::time::timeout(Duration::from_millis(500), tokio::spawn(running)).await else {
            return (StatusCode::ACCEPTED, String::new());
        };
        self.running.lock().remove(&call);
        answer
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [address, table, databases @ ..] = &arguments[..] else {
        bail!("usage: mover ADDRESS TABLE PNODE=DATABASE_URL...")
    };
    let databases = databases
        .iter()
        .map(|pair| {
            pair.split_once('=').map(|(name, url)| (name.into(), url.into())).context("write PNODE=DATABASE_URL")
        })
        .collect::<Result<_>>()?;
    let mover = Arc::new(Mover { table: table.clone(), databases, running: Mutex::default() });
    for name in mover.databases.keys() {
        let create = r#"CREATE TABLE IF NOT EXISTS ringway_calls (first text COLLATE "C", last text COLLATE "C", version bigint)"#;
        mover.connect(&Pnode { name: name.clone() }).await?.batch_execute(create).await?;
    }
    let routes = Router::new().route("/", post(move |Json(call)| mover.answer(call)));
    Ok(axum::serve(tokio::net::TcpListener::bind(address).await?, routes).await?)
}
