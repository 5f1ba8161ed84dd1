//! Streams every object out in order of point, so each appears once even while vnodes move.

use anyhow::{Context, Result};

use super::{
    direct::{Retry, store_ring},
    output::{self, count},
    session::Session,
};
use crate::{
    client::bulk,
    placement::{Point, PointRange, Ring},
    protocol::{ApiError, Code, line, shard::Chunk},
};

async fn next_chunk(session: &Session, ring: &mut Ring, start: Point) -> Result<Chunk, ApiError> {
    let mut attempts = Retry::start();
    loop {
        match bulk::scan(&session.clients, ring, PointRange { start, end: Point::MAX }, 5000).await {
            Err(error)
                if attempts.has_time()
                    && !matches!(
                        error.code,
                        Code::VnodeDisabled | Code::ShardRestored | Code::Unauthorized | Code::Forbidden
                    ) => {}
            scanned => return scanned,
        }
        attempts.wait(session, ring).await;
    }
}

pub(super) async fn run(session: &Session) -> Result<()> {
    let mut ring = store_ring(session).await?;
    let bar = output::progress_bar();
    let mut next = Some(Point::MIN);
    let mut dumped = 0;
    let mut printing = None::<tokio::task::JoinHandle<Result<()>>>;
    while let Some(start) = next {
        let chunk = next_chunk(session, &mut ring, start).await;
        if let Some(printing) = printing.take() {
            printing.await??;
        }
        let chunk = chunk.with_context(|| {
            format!("the dump is INCOMPLETE: it stopped at point {start}, after {} objects", count(dumped))
        })?;
        (next, dumped) = (chunk.next, dumped + chunk.rows.len() as u64);
        bar.set_position((PointRange { start: Point::MIN, end: start }.share() * 1000.0) as u64);
        bar.set_message(format!("{} objects", count(dumped)));
        // One chunk is printed while the next is fetched.
        let bar = bar.clone();
        printing = Some(tokio::task::spawn_blocking(move || {
            let mut lines = vec![];
            chunk.rows.iter().for_each(|row| line::write(row, &mut lines));
            bar.suspend(|| output::bytes(&lines))
        }));
    }
    if let Some(printing) = printing {
        printing.await??;
    }
    bar.finish_and_clear();
    output::note(format_args!("dumped {} objects", count(dumped)));
    Ok(())
}
