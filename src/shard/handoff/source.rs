//! The source's side of a handoff. It acts only when the target calls: it forgets the last round,
//! commits if nothing is left, and otherwise gives the next round, perhaps with writes parked.

use crate::{
    clock,
    protocol::{
        ApiError,
        fence::RangeState,
        handoff::{Arm, Tail, TailPull},
        shard::{Changes, Round, Token},
    },
    sabotage::{self, Safeguard, failpoint},
    shard::{
        arms::{Armed, Grant, Parking},
        source::{drop_round, first_changes},
        state::ShardState,
        store::{
            Store,
            session::{Session, Storage},
            tokens::CopyId,
        },
    },
};

fn has_all(pull: &TailPull, tokens: &[Token]) -> bool {
    tokens.len() == pull.known.len() && tokens.iter().zip(&pull.known).all(|(token, known)| token.is_among(known))
}

/// The arm if the handoff is still open, or else the answer.
fn standing<'a>(state: &'a ShardState, pull: &TailPull) -> Result<Result<&'a Armed, Tail>, ApiError> {
    state.check(&pull.to)?;
    Ok(match state.arms.get(&pull.id) {
        Some(armed) if armed.stands(&state.fence, RangeState::Logging) => Ok(armed),
        Some(Armed { grant: Some(grant), .. }) if has_all(pull, &grant.tokens) => Err(Tail::Granted(grant.serial)),
        _ => Err(Tail::Lost),
    })
}

async fn is_log_empty(db: &impl Session, arm: &Arm) -> Result<bool, ApiError> {
    Ok(db.first_changes(&arm.pieces, 1).await?.is_empty())
}

fn parked(old: &ShardState, arm: &Arm, pull: &TailPull) -> ShardState {
    let (mut new, now) = (old.clone(), clock::now());
    new.arms.update(&arm.id, |armed| armed.parking = Some(Parking { since: now, millis: pull.park_ms }));
    if pull.brake_ms > 0 {
        new.fence =
            old.fence.changed(&arm.pieces, |status| status.braked(pull.brake_ms.max(status.brake_ms(now)), now));
    }
    new
}

fn released(old: &ShardState, arm: &Arm, tokens: Vec<Token>) -> ShardState {
    let mut new = old.clone();
    new.identity.serial += 1;
    new.fence = new.arms.release(&old.fence, arm, Grant { serial: new.identity.serial, tokens });
    new
}

/// One transaction. Gives the answer, unless that is another round.
async fn try_to_commit<D: Storage>(store: &Store<D>, pull: &TailPull) -> Result<Option<Tail>, ApiError> {
    let transaction = store.database.begin().await?;
    let state = store.shard_state(&transaction).await?;
    let Armed { arm, parking, .. } = match standing(&state, pull)? {
        Ok(armed) => armed,
        Err(answer) => return Ok(Some(answer)),
    };
    let copies = CopyId::of_pieces(arm);
    if let Some(taken) = &pull.taken {
        drop_round(&transaction, copies[0], Some(taken.swap), &taken.points, &taken.ids).await?;
    }
    // The lock makes every write to this database wait, so it is taken only when that may help.
    let may_park = pull.park_ms > 0 && !parking.is_some_and(|parking| parking.is_recent(clock::now()));
    let seemed_empty = is_log_empty(&transaction, arm).await?;
    if !seemed_empty && !may_park {
        return transaction.commit().await.map(|()| None);
    }

    transaction.lock_fence().await?;
    let state = store.shard_state(&transaction).await?;
    if let Err(answer) = standing(&state, pull)? {
        return Ok(Some(answer));
    }
    // The log is read first. A late call that empties it changes a token too, which then shows.
    let is_empty =
        if sabotage::removed(Safeguard::EmptyLog) { seemed_empty } else { is_log_empty(&transaction, arm).await? };
    let tokens = transaction.source_tokens(&copies).await?;
    if !has_all(pull, &tokens) {
        return Ok(Some(Tail::Lost));
    }
    if is_empty {
        let new = store.commit_state(transaction, &state, released(&state, arm, tokens)).await?;
        failpoint("grant").await;
        Ok(Some(Tail::Granted(new.identity.serial)))
    } else if may_park {
        store.commit_state(transaction, &state, parked(&state, arm, pull)).await.map(|_| None)
    } else {
        transaction.commit().await.map(|()| None)
    }
}

pub async fn tail<D: Storage>(store: &Store<D>, pull: &TailPull) -> Result<Tail, ApiError> {
    if let Some(answer) = try_to_commit(store, pull).await? {
        return Ok(answer);
    }
    let snapshot = store.database.snapshot().await?;
    let state = store.shard_state(&snapshot).await?;
    let Armed { arm, parking, .. } = match standing(&state, pull)? {
        Ok(armed) => armed,
        Err(answer) => return Ok(answer),
    };
    let is_parked = parking.is_some_and(|parking| parking.is_in_force(clock::now()));
    let tokens = snapshot.source_tokens(&CopyId::of_pieces(arm)).await?;
    if !has_all(pull, &tokens) {
        return Ok(Tail::Lost);
    }
    let changes: Changes = first_changes(&snapshot, &arm.pieces, pull.max_rows, pull.max_bytes).await?;
    Ok(Tail::Round(Round { token: tokens[0], changes }, is_parked))
}
