//! The same random commands go to a fence in memory, as in the simulation, and to one in PostgreSQL.
//! A second store, which is never told of them, must then treat each request as the first would.

#[path = "../cli/dev/postgres.rs"]
#[allow(clippy::duplicate_mod, reason = "a shard may not import the commands")]
mod installation;

use std::{os::unix::fs::PermissionsExt, sync::Arc};

use jiff::Timestamp;

use super::{
    batch::{Addressed, Reader, Writer},
    directive::apply_directive,
    store::{SCHEMA, Store, changes},
};
use crate::{
    placement::{Key, Mode, Point, PointRange, RingVersion},
    postgres::{Database, Target},
    protocol::{
        batch::{Addressee, Outcome, Read, Write},
        fence::{Command, Fence, RangeCommand},
        shard::{Change, Directive, Expected},
    },
    transport::batcher::Runner,
};

fn refusal(outcomes: Vec<Outcome>) -> Result<(), crate::protocol::batch::Refusal> {
    if let [Outcome::Refused(refusal)] = &outcomes[..] { Err(refusal.clone()) } else { Ok(()) }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stored_fence_acts_as_the_one_in_memory() {
    let dir = tempfile::Builder::new().permissions(std::fs::Permissions::from_mode(0o755)).tempdir().unwrap();
    let postgres = installation::Installation::find(std::env::var_os("RINGWAY_PG_BIN").map(Into::into)).unwrap();
    let data = dir.path().join("data");
    assert!(postgres.make_dir(&data).unwrap());
    postgres
        .run("initdb", ["-U", "t", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync", data.to_str().unwrap()])
        .unwrap();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut server =
        postgres.server(&data, "127.0.0.1", port).arg("-F").stderr(std::process::Stdio::null()).spawn().unwrap();
    let database =
        Database::new(Target::parse(&format!("postgres://t@127.0.0.1:{port}/postgres")).unwrap(), &SCHEMA, 4);
    tokio::time::timeout(std::time::Duration::from_secs(60), database.migrate_when_up()).await.unwrap().unwrap();

    let told = Store::new(database.clone());
    let untold = Arc::new(Store::new(database.clone()));
    let to = Arc::new(Addressee::default());
    let direct = async |version, change| {
        let changed = told.change(|old, contents| {
            let expected = Expected { database_id: old.identity.database_id.clone(), ..Expected::default() };
            apply_directive(
                old,
                contents,
                &Directive { to: (*to).clone(), expected, version, change, copy: None },
                Timestamp::UNIX_EPOCH,
            )
        });
        changed.await.map(|shard_state| shard_state.fence.clone())
    };
    direct(RingVersion(1), Change::Join { ring: "r".into(), keep_replaced: false }).await.unwrap();

    let mut random = fastrand::Rng::with_seed(1);
    let mut fence = Fence::default();
    let mut applied = std::collections::BTreeSet::new();
    for round in 0..1500 {
        use Command::*;
        let mode = [Mode::Writable, Mode::Writable, Mode::ReadOnly, Mode::Disabled][random.usize(..4)];
        let commands = [
            Own(mode),
            SetMode(mode),
            Log { brake_ms: 5 },
            Freeze,
            Release,
            Purge { after_seconds: 9 },
            Reopen,
            Receive(mode),
            Seal,
            Adopt,
            Open,
            Discard,
            Assume(mode),
            Erase,
        ];
        let start = random.u64(..4) << 62;
        let range = PointRange {
            start: Point(start),
            end: Point(start.saturating_add(u64::MAX >> [1, 2, 2, 2, 2, 3][random.usize(..6)])),
        };
        let version = RingVersion(round + random.u64(..6));
        // Half of the time an interval takes its next step in a move, so that every state is reached.
        let interval = fence.intervals()[random.usize(..fence.intervals().len())].range;
        let steps =
            [Release, Freeze, Adopt, Seal, Open, Purge { after_seconds: 9 }, Log { brake_ms: 0 }, Receive(mode)];
        let mut steps = steps.into_iter().map(|command| RangeCommand { range: interval, command });
        let onward = steps.find(|order| fence.apply(version, &[*order], Timestamp::UNIX_EPOCH).is_ok());
        let range = if round > 3 && random.bool() { interval } else { range };
        let order = onward.filter(|_| round > 3 && random.bool());
        let order = order.unwrap_or(RangeCommand {
            range,
            command: commands[if round > 3 { random.usize(..commands.len()) } else { 0 }],
        });
        let expected = fence.apply(version, &[order], Timestamp::UNIX_EPOCH);
        assert_eq!(direct(version, Change::Fence(vec![order])).await, expected);
        let Ok(next) = expected else { continue };
        fence = next;
        applied.insert(order.command.to_string());

        let key = Key::new("a", "b", &round.to_string()).unwrap();
        let db = database.connect().await.unwrap();
        let status = fence.at(key.point());
        let point = key.point();
        let write = Write {
            key: key.clone(),
            doc: Some("1".into()),
            etag: "e".into(),
            modified: None,
            conditions: Default::default(),
            trace: String::new(),
        };
        let read = Reader(Arc::new(Store::new(database.clone())))
            .run(vec![Addressed { to: Arc::clone(&to), under: None, item: Read { key, trace: String::new() } }])
            .await;
        let written =
            Writer(Arc::clone(&untold)).run(vec![Addressed { to: Arc::clone(&to), under: None, item: write }]).await;
        assert_eq!(
            (refusal(read), refusal(written), &untold.last_seen().fence),
            (status.admit_read(), status.admit_write(None), &fence)
        );
        let logged = changes::points(&db, PointRange { start: point, end: point }).await.unwrap();
        assert_eq!(!logged.is_empty(), status.logs_writes() && status.admit_write(None).is_ok());
    }
    assert_eq!(applied.len(), 14, "{applied:?}");
    server.wait().unwrap();
}
