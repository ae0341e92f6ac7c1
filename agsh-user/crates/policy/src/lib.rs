//! Decides what a sealed manifest allows, and compiles it into the kernel's table.
//!
//! The root daemon links this crate. The code that seals a manifest from a user's files is in `agsh-manifest`.
//!
//! The modules are layers, and each imports only from those listed before it:
//!
//! 1. `error`: the error type.
//! 2. `model`: the data types, such as rules and the sealed manifest.
//! 3. `syntax`: parses TOML files into rules, and writes the canonical form.
//! 4. `evaluate`: decides and explains one operation.
//! 5. `compile`: builds the automata and the kernel's table.
//! 6. `subset`: checks that one policy allows no more than another.
//! 7. `host`: resolves this host's symbolic links.
#![forbid(unsafe_code)]

pub mod compile;
pub mod error;
mod evaluate;
mod host;
mod model;
pub mod subset;
mod syntax;

pub use agsh_patterns::address::Block;
pub use agsh_patterns::bound::Bound;
pub use agsh_patterns::glob::Glob;
pub use agsh_patterns::names::HostName;
pub use agsh_patterns::pattern::{Part, PathVariables, Pattern, Subject};
pub use agsh_patterns::ports::Ports;
pub use agsh_patterns::target::{Endpoint, Origin, Target};
pub use agsh_patterns::{address, command, glob};

pub use crate::compile::cache::AutomatonCache;
pub use crate::compile::mounts::{Mounts, STAND_IN_SOURCE};
pub use crate::compile::table::{Compiled, TableInputs};
pub use crate::evaluate::decision::{Decision, NO_RULE};
pub use crate::evaluate::evaluator::{Access, Evaluator};
pub use crate::evaluate::hits::Hit;
pub use crate::evaluate::losses::Causes;
pub use crate::evaluate::{decision, evaluator, network};
pub use crate::host::links::Links;
pub use crate::host::{linked, links};
pub use crate::model::ceiling::Ceiling;
pub use crate::model::effect::Effect;
pub use crate::model::egress::{EgressSettings, MAX_ADMIT_SECONDS};
pub use crate::model::grant::{Grant, RequestedRights};
pub use crate::model::http::{HttpRule, HttpRuleSpec, Purpose, Site};
pub use crate::model::layers::NameNote;
pub use crate::model::limits::{Limit, Limits};
pub use crate::model::loss::Loss;
pub use crate::model::model_servers::{Model, NO_MODEL, Server};
pub use crate::model::observing::OBSERVING_ORIGIN;
pub use crate::model::programs::{Gate, Invocation, ProgramRule, Ruling};
pub use crate::model::repository::Repository;
pub use crate::model::rollout::{Mode, Requirements};
pub use crate::model::rules::{Author, Kind, List, Rule, denies_at_least};
pub use crate::model::sealed::{Observing, PathRule, Recording, SealedManifest};
pub use crate::model::survey::{MAX_RESTRICTED, MAX_STAND_IN_BYTES, MAX_STAND_INS, StandIn, Survey};
pub use crate::model::switches::Switch;
pub use crate::model::tool_servers::{Place, ToolServer, split_tool_verb, tool_verb};
pub use crate::model::{http, limits, validate, verbs};
pub use crate::syntax::canonical::CANONICAL_FORMAT;
pub use crate::syntax::document::{Body, HostFile};
pub use crate::syntax::groups::{self, GIT, GROUPS, HISTORY, LAYOUT, PROJECT_TOP, SECRETS, SUBMODULES};
pub use crate::syntax::layers::resolve_layers;
pub use crate::syntax::roles::{self, Roles, SHIPPED};
pub use crate::syntax::source::Source;
pub use crate::syntax::specs::{PlaceSpec, ServerSpec};
