//! Limits a run's manifest to what the tier and the autonomy level of an agent identity allow.

use agsh_policy::{SealedManifest, verbs};

/// The highest autonomy level, which restricts nothing.
pub const FULL_AUTONOMY: u32 = 2;
/// The verbs that start or manage child runs, and so delegate rights.
const DELEGATING: [&str; 3] = ["spawn_agent", "wait_agent", "grant_child"];

/// The rank of an agent identity among the agents of one user.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The user's first agent, which is created by genesis.
    Owner,
    /// May start child runs and grant rights to them.
    Admin,
    /// May not start child runs or grant rights.
    Member,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Owner => "owner",
            Self::Admin => "admin",
            Self::Member => "member",
        }
    }

    pub fn parse(name: &str) -> Option<Self> {
        [Self::Owner, Self::Admin, Self::Member].into_iter().find(|tier| tier.name() == name)
    }
}

fn allows(tier: Tier, autonomy: u32, verb: &str) -> bool {
    verbs::autonomy_for(verb) <= Some(autonomy.into()) && !(tier == Tier::Member && DELEGATING.contains(&verb))
}

/// Lowers the manifest's autonomy to `autonomy`, and removes the verbs that an agent with this tier and autonomy may
/// not call.
pub fn cap(sealed: &mut SealedManifest, tier: Tier, autonomy: u32) {
    if sealed.limits.autonomy() > autonomy.into() {
        sealed.limits.autonomy = Some(autonomy.into());
    }
    sealed.verbs.retain(|verb| allows(tier, autonomy, verb));
}

/// Returns whether the manifest is already within the limits that [`cap`] would apply.
pub fn is_within(sealed: &SealedManifest, tier: Tier, autonomy: u32) -> bool {
    sealed.limits.autonomy() <= autonomy.into() && sealed.verbs.iter().all(|verb| allows(tier, autonomy, verb))
}
