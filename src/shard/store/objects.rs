//! Batches of reads and writes, each in one statement that also checks the fence's stamp.

use std::collections::HashSet;

use bytes::Bytes;
use itertools::Itertools;
use jiff::Timestamp;
use tokio_postgres::types::ToSql;

use super::shard_state::Store;
use crate::{
    placement::Key,
    postgres::{Connection, DbError},
    protocol::{
        batch::{Outcome, Receipt, Write},
        object::Object,
    },
    shard::state::ShardState,
};

impl Store {
    /// `None` if `shard_state` is out of date. Otherwise for each key `None` if its document is over `max_bytes`.
    pub async fn get(
        &self,
        db: &Connection,
        shard_state: &ShardState,
        keys: &[&Key],
        max_bytes: i32,
    ) -> Result<Option<Vec<Option<Outcome>>>, DbError> {
        let sql = "SELECT (SELECT stamp FROM identity), k.at, o.etag, o.modified,
                CASE WHEN octet_length(o.doc) <= $4 THEN o.doc END
            FROM unnest($1::text[], $2::text[], $3::text[]) WITH ORDINALITY AS k (account, bucket, name, at)
            LEFT JOIN LATERAL (
                SELECT etag, modified, doc FROM objects WHERE (account, bucket, name) = (k.account, k.bucket, k.name) OFFSET 0
            ) o ON true";
        let [accounts, buckets, names] =
            [Key::account, Key::bucket, Key::name].map(|part| keys.iter().copied().map(part).collect_vec());
        let mut outcomes = vec![None; keys.len()];
        for row in db.query(sql, &[&accounts, &buckets, &names, &max_bytes]).await? {
            if row.get::<_, Option<i64>>(0) != Some(shard_state.stamp) {
                return Ok(None);
            }
            outcomes[row.get::<_, i64>(1) as usize - 1] = match (row.get(2), row.get::<_, Option<&[u8]>>(4)) {
                (None, _) => Some(Outcome::Missing),
                (Some(etag), doc) => doc
                    .map(|doc| Outcome::Found(Object { etag, modified: row.get(3), doc: Bytes::copy_from_slice(doc) })),
            };
        }
        Ok(Some(outcomes))
    }

    /// Applies writes that `shard_state` admits, or gives `None` if it is out of date. They must be in
    /// order of key, so that two batches cannot deadlock.
    pub async fn put(
        &self,
        db: &Connection,
        shard_state: &ShardState,
        writes: &[&Write],
    ) -> Result<Option<Vec<Outcome>>, DbError> {
        let now = Timestamp::from_microsecond(Timestamp::now().as_microsecond()).unwrap_or_default();
        let points = writes.iter().map(|write| write.key.point()).collect_vec();
        let logged = points
            .iter()
            .filter(|point| shard_state.fence.at(**point).logs_writes())
            .map(|point| point.to_bigint())
            .collect_vec();
        let stored_points = points.iter().map(|point| point.to_bigint()).collect_vec();
        let times = writes.iter().map(|write| write.modified.unwrap_or(now)).collect_vec();
        let [accounts, buckets, names] = [Key::account, Key::bucket, Key::name]
            .map(|part| writes.iter().map(|write| part(&write.key)).collect_vec());
        let etags = writes.iter().map(|write| &*write.etag).collect_vec();
        let docs = writes.iter().map(|write| write.doc.as_deref()).collect_vec();
        let mut parameters: Vec<&(dyn ToSql + Sync)> =
            vec![&shard_state.stamp, &logged, &stored_points, &times, &accounts, &buckets, &names, &etags, &docs];

        let keep_replaced = shard_state.identity.current().is_some_and(|member| member.keep_replaced);
        let plain = writes.iter().all(|write| write.doc.is_some() && write.conditions.is_empty())
            && writes.is_sorted_by(|a, b| a.key < b.key);
        let letters: Option<String> = if plain && !keep_replaced {
            let row = db.one("SELECT put_objects($1, $2, $3, $4, $5, $6, $7, $8, $9)", &parameters).await?;
            let created = row.get::<_, Option<Vec<&str>>>(0).map(HashSet::<_>::from_iter);
            created.map(|created| etags.iter().map(|etag| if created.contains(etag) { 'C' } else { 'R' }).collect())
        } else {
            let if_matches = writes.iter().map(|write| write.conditions.if_match.as_deref()).collect_vec();
            let if_none_matches = writes.iter().map(|write| write.conditions.if_none_match.as_deref()).collect_vec();
            parameters.extend([&if_matches as &(dyn ToSql + Sync), &if_none_matches, &keep_replaced]);
            db.one("SELECT write_objects($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)", &parameters).await?.get(0)
        };

        let outcome = |(at, letter): (usize, char)| {
            let receipt = Receipt { modified: times[at], brake_ms: shard_state.fence.at(points[at]).brake_ms(now) };
            match letter {
                'C' => Outcome::Created(receipt),
                'R' => Outcome::Replaced(receipt),
                'D' => Outcome::Deleted(receipt),
                'M' => Outcome::Missing,
                _ => Outcome::ConditionFailed,
            }
        };
        Ok(letters.map(|letters| letters.char_indices().map(outcome).collect()))
    }
}
