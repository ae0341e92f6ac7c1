//! What an agent identity leaves of a run's manifest.

/// The autonomy that caps nothing.
pub const FULL_AUTONOMY: u32 = 2;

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
