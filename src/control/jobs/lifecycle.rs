//! Clones and deletes whole rings.

use super::{
    bulk::fill,
    job::Job,
    ranges::{enforce_mode, record_mode},
    topology::enrol,
};
use crate::{
    client::bulk,
    control::{
        rules::{
            claims::Wants,
            fault::{Fault, Stop},
            operation::{Checkpoint, Stage},
            transitions::check_transition,
        },
        store::sessions,
    },
    placement::{Mode, Point, PointRange, RingVersion, transitions::Condition},
    protocol::{
        batch::Write,
        fence::{Command, RangeCommand},
        operation::HoldCode,
        shard::Change,
    },
};

const ALL: &[PointRange] = &[PointRange::ALL];

/// The job belongs to the new ring, which stays disabled until it holds everything.
pub async fn clone(job: &Job, source: &str, source_id: &str) -> Result<String, Stop> {
    let source_ring = async || match job.control.ring(source).await {
        Ok((_, ring)) if ring.id() == source_id => Ok(ring),
        Err(error) if error.code != crate::protocol::Code::RingNotFound => Err(Fault::from(error)),
        _ => Err(Fault::permanent(HoldCode::IllegalTransition, format!("ring {source} has been deleted"))),
    };
    if job.checkpoint().stage == Stage::Fresh {
        enrol(job, RingVersion::FIRST).await?;
        job.check_stop_requested()?;
        job.claim_all(Wants::from([job.ring_id.clone(), source_id.to_owned()].map(|ring| (ring, ALL.to_vec()))))
            .await?;
        check_transition(&*source_ring().await?, ALL, Condition::Exporting)?;
        job.remember(Checkpoint { cursor: Some(Point::MIN), ..job.checkpoint() });
        record_mode(job, ALL, Mode::Disabled, Stage::Begun, &format!("cloning ring {source}")).await?;
    }
    if job.checkpoint().stage == Stage::Begun {
        enforce_mode(job, ALL).await?;
        job.check_stop_requested()?;
        job.meter.say(format!("copying ring {source}"));
        while let Some(start) = job.checkpoint().cursor {
            let chunk = bulk::scan(
                &job.control.clients,
                &*source_ring().await?,
                PointRange { start, end: Point::MAX },
                bulk::CHUNK_ROWS as u32,
            )
            .await?;
            let rows: Vec<Write> = chunk.rows.into_iter().map(Into::into).collect();
            fill(job, &*job.ring().await?, job.checkpoint().version, &rows).await?;
            job.meter.set_fraction(PointRange { start: Point::MIN, end: start }.share());
            job.save(Checkpoint { cursor: chunk.next, ..job.checkpoint() }).await?;
        }
        record_mode(job, ALL, Mode::Writable, Stage::Closing, &format!("cloned ring {source}")).await?;
    }
    enforce_mode(job, ALL).await?;
    Ok(format!("cloned ring {source}"))
}

/// The ring's own rows go when the operation is recorded as done.
pub async fn delete(job: &Job) -> Result<String, Stop> {
    if job.checkpoint().stage == Stage::Fresh {
        job.check_stop_requested()?;
        job.claim(ALL).await?;
        if let Some(proxy) = sessions::proxies(&job.control.database.connect().await?, &job.ring_id)
            .await?
            .iter()
            .find(|proxy| proxy.live)
        {
            return Err(Fault::transient(format!("proxy {} is live; stop it", proxy.id)).into());
        }
        record_mode(job, ALL, Mode::Disabled, Stage::Begun, "deleting the ring").await?;
    }
    let shards = job.shards().await?;
    let version = job.checkpoint().version;
    if job.checkpoint().stage == Stage::Begun {
        // A pnode whose enrolment was cancelled joins now, so that all can leave alike.
        shards
            .direct_all(version, shards.to_each(|_| Change::Join { ring: job.ring_name.clone(), keep_replaced: false }))
            .await?;
        shards
            .direct_all(
                version,
                shards
                    .to_each(|_| Change::Fence(vec![RangeCommand { range: PointRange::ALL, command: Command::Erase }])),
            )
            .await?;
        job.save(Checkpoint { stage: Stage::Closing, ..job.checkpoint() }).await?;
    }
    shards.direct_all(version, shards.to_each(|_| Change::Leave)).await.map_err(Fault::expected)?;
    Ok(format!("deleted ring {}", job.ring_name))
}
