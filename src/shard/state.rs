//! A database's identity and fence, and the requests that they admit.

use crate::placement::{PointRange, RingVersion};
use crate::protocol::{
    ApiError, Code,
    batch::{Addressee, Refusal},
    fence::Fence,
    pulse::Pulse,
    shard::{Identity, Membership},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardState {
    pub stamp: i64,
    pub identity: Identity,
    pub fence: Fence,
}

impl ShardState {
    pub fn admit(&self, to: &Addressee) -> Result<&Membership, Refusal> {
        match self.identity.current() {
            _ if self.identity.quarantined => Err(Refusal::Quarantined),
            Some(member) if member.address == *to => Ok(member),
            Some(_) => Err(Refusal::Unavailable("its address leads to another pnode's database".into())),
            None => Err(Refusal::Unavailable("its database has not joined the ring".into())),
        }
    }

    /// A restored database may hold the only copy of something, until an operator says otherwise.
    pub fn may_purge(&self) -> bool {
        !self.identity.quarantined || self.identity.current().is_some_and(|member| member.recovering)
    }

    pub fn check(&self, to: &Addressee) -> Result<&Membership, ApiError> {
        self.admit(to).map_err(|refusal| {
            if refusal == Refusal::Quarantined { Code::ShardRestored } else { Code::ForeignIdentity }
                .because(refusal.to_string())
        })
    }
}

/// What else in the database a change may depend on.
#[derive(Default)]
pub struct Contents {
    pub has_replaced: bool,
    pub pulse: Pulse,
    /// The ranges of each copy that this database has confirmed against their source.
    pub confirmed: Vec<(RingVersion, PointRange)>,
}
