//! What an agent identity leaves of a run's manifest.

use agsh_policy::{SealedManifest, verbs};

/// The autonomy that caps nothing.
pub const FULL_AUTONOMY: u32 = 2;
/// The verbs that pass authority on.
const DELEGATING: [&str; 3] = ["spawn_agent", "wait_agent", "grant_child"];

/// An agent's standing among its user's agents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The one that genesis makes.
    Owner,
    /// May start children, and pass authority to them.
    Admin,
    /// Works alone.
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

pub fn cap(sealed: &mut SealedManifest, tier: Tier, autonomy: u32) {
    if sealed.limits.autonomy() > autonomy.into() {
        sealed.limits.autonomy = Some(autonomy.into());
    }
    sealed.verbs.retain(|verb| allows(tier, autonomy, verb));
}

/// Whether [`cap`] would change nothing.
pub fn is_within(sealed: &SealedManifest, tier: Tier, autonomy: u32) -> bool {
    sealed.limits.autonomy() <= autonomy.into() && sealed.verbs.iter().all(|verb| allows(tier, autonomy, verb))
}
