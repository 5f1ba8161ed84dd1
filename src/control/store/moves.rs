//! An operation's list of moves, for people to read. The wave in its checkpoint is what drives them.

use itertools::Itertools;

use super::{Stored, word};
use crate::{
    placement::{Ring, VnodeId, planner::Move},
    postgres::Connection,
    protocol::operation::{MoveDocument, OperationId, Phase},
};

/// Makes these the pending moves, and gives the number that are done.
pub async fn plan(transaction: &Connection, operation: OperationId, ring: &Ring, moves: &[Move]) -> Stored<u64> {
    let describe = |step: &Move| {
        (
            i64::from(step.vnode.entry.id.0),
            ring.owner(&step.vnode.entry).name(),
            ring.pnodes()[ring.index_of(step.to)].name(),
        )
    };
    let (vnodes, sources, targets): (Vec<_>, Vec<_>, Vec<_>) = moves.iter().map(describe).multiunzip();
    let sql = "DELETE FROM moves WHERE operation = $1 AND vnode = ANY(ARRAY(
        SELECT vnode FROM moves WHERE operation = $1 AND phase = 'pending' EXCEPT SELECT unnest($2::bigint[])))";
    transaction.execute(sql, &[&operation.0, &vnodes]).await?;
    let sql = "INSERT INTO moves SELECT $1::bigint, * FROM (
            SELECT *, 'pending' FROM unnest($2::bigint[], $3::text[], $4::text[])
            EXCEPT SELECT vnode, source, target, phase FROM moves WHERE operation = $1
        ) changed ON CONFLICT (operation, vnode)
        DO UPDATE SET source = excluded.source, target = excluded.target, phase = 'pending'";
    transaction.execute(sql, &[&operation.0, &vnodes, &sources, &targets]).await?;
    Ok(transaction
        .one("SELECT count(*) FROM moves WHERE operation = $1 AND phase = 'done'", &[&operation.0])
        .await?
        .get::<_, i64>(0) as u64)
}

pub async fn set_phase(
    transaction: &Connection,
    operation: OperationId,
    vnodes: &[VnodeId],
    phase: Phase,
) -> Stored<()> {
    let vnodes = vnodes.iter().map(|id| i64::from(id.0)).collect_vec();
    transaction
        .execute(
            "UPDATE moves SET phase = $3 WHERE operation = $1 AND vnode = ANY($2)",
            &[&operation.0, &vnodes, &<&str>::from(phase)],
        )
        .await?;
    Ok(())
}

/// A move that was committed counts as done, and any other as cancelled.
pub async fn close(transaction: &Connection, operation: OperationId) -> Stored<()> {
    let sql = "UPDATE moves SET phase = CASE WHEN phase IN ('committed', 'writable') THEN 'done' ELSE 'cancelled' END \
               WHERE operation = $1 AND phase <> 'done'";
    transaction.execute(sql, &[&operation.0]).await?;
    Ok(())
}

pub async fn page(
    db: &Connection,
    operation: OperationId,
    after: Option<u32>,
    limit: i64,
) -> Stored<Vec<MoveDocument>> {
    let sql =
        "SELECT vnode, source, target, phase FROM moves WHERE operation = $1 AND vnode > $2 ORDER BY vnode LIMIT $3";
    let document = |row: &tokio_postgres::Row| {
        Ok(MoveDocument {
            vnode: VnodeId(row.get::<_, i64>(0) as u32),
            from: row.get(1),
            to: row.get(2),
            phase: word(row, "phase")?,
        })
    };
    db.query(sql, &[&operation.0, &after.map_or(-1, i64::from), &limit]).await?.iter().map(document).collect()
}
