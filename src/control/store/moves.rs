//! An operation's list of moves, for people to read. The wave in its checkpoint is what drives them.
//! A move is written once, when it is planned. Its phase follows from the waves.

use std::collections::HashSet;

use itertools::Itertools;

use super::Stored;
use crate::{
    placement::{Ring, VnodeId, planner::Move},
    postgres::Connection,
    protocol::operation::{MoveDocument, OperationId, Phase},
};

/// The vnodes of the waves that are done, at least those from `first` to `last`.
async fn moved(db: &Connection, operation: OperationId, first: i64, last: i64) -> Stored<HashSet<i64>> {
    let sql = "SELECT vnodes FROM waves WHERE operation = $1 AND last_vnode >= $2 AND first_vnode <= $3";
    Ok(db.query(sql, &[&operation.0, &first, &last]).await?.iter().flat_map(|row| row.get::<_, Vec<i64>>(0)).collect())
}

pub async fn record_wave(transaction: &Connection, operation: OperationId, vnodes: &[i64]) -> Stored<()> {
    let sql =
        "INSERT INTO waves SELECT $1, min(vnode), max(vnode), $2 FROM unnest($2::bigint[]) vnode HAVING count(*) > 0";
    transaction.execute(sql, &[&operation.0, &vnodes]).await?;
    Ok(())
}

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
    let mut done = moved(transaction, operation, 0, i64::MAX).await?;
    let moves_again = vnodes.iter().filter(|vnode| done.remove(vnode)).count() > 0;
    let done = done.into_iter().collect_vec();
    if moves_again {
        transaction.execute("DELETE FROM waves WHERE operation = $1", &[&operation.0]).await?;
        record_wave(transaction, operation, &done).await?;
    }
    // A control of protocol 1 records phases in the rows themselves.
    let sql = "DELETE FROM moves WHERE operation = $1 AND vnode = ANY(ARRAY(
        SELECT vnode FROM moves WHERE operation = $1 AND phase <> 'done' EXCEPT SELECT unnest($2::bigint[] || $3::bigint[])))";
    transaction.execute(sql, &[&operation.0, &vnodes, &done]).await?;
    let sql = "INSERT INTO moves SELECT $1::bigint, * FROM (
            SELECT *, 'pending' FROM unnest($2::bigint[], $3::text[], $4::text[])
            EXCEPT SELECT vnode, source, target, phase FROM moves WHERE operation = $1
        ) changed ON CONFLICT (operation, vnode)
        DO UPDATE SET source = excluded.source, target = excluded.target, phase = 'pending'";
    transaction.execute(sql, &[&operation.0, &vnodes, &sources, &targets]).await?;
    let all: i64 = transaction.one("SELECT count(*) FROM moves WHERE operation = $1", &[&operation.0]).await?.get(0);
    Ok((all as u64).saturating_sub(vnodes.len() as u64))
}

/// Each is `done` or `pending`.
pub async fn page(
    db: &Connection,
    operation: OperationId,
    after: Option<u32>,
    limit: i64,
) -> Stored<Vec<MoveDocument>> {
    let sql =
        "SELECT vnode, source, target, phase FROM moves WHERE operation = $1 AND vnode > $2 ORDER BY vnode LIMIT $3";
    let rows = db.query(sql, &[&operation.0, &after.map_or(-1, i64::from), &limit]).await?;
    let [first, last] = [rows.first(), rows.last()].map(|row| row.map_or(0, |row| row.get(0)));
    let done = moved(db, operation, first, last).await?;
    let document = |row: &tokio_postgres::Row| {
        let vnode: i64 = row.get(0);
        let phase = if done.contains(&vnode) || row.get::<_, &str>(3) == "done" { Phase::Done } else { Phase::Pending };
        MoveDocument { vnode: VnodeId(vnode as u32), from: row.get(1), to: row.get(2), phase }
    };
    Ok(rows.iter().map(document).collect())
}
