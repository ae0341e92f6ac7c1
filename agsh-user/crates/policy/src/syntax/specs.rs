//! The tables of `[[programs]]`, `[[after]]` and `[servers]` as they are written, before their paths are expanded.

use std::collections::BTreeMap;
use std::ops::Range;

use agsh_patterns::bound::Bound;
use agsh_patterns::command::{CommandPattern, Word};

use crate::model::http::HttpRule;
use crate::model::programs::Gate;
use crate::model::rules::Kind;
use crate::syntax::values::Entry;

/// What the two kinds of layer have in common.
#[derive(Clone, Debug, Default)]
pub(crate) struct LayerSpec {
    pub(crate) origin: String,
    /// A later table of the same name replaces this one.
    pub(crate) name: Option<String>,
    pub(crate) reason: Option<String>,
    /// The strings of `drop`.
    pub(crate) words: Vec<Entry>,
    pub(crate) lists: Vec<BTreeMap<Kind, Vec<Entry>>>,
    pub(crate) verbs: Vec<Word>,
}

#[derive(Clone, Debug)]
pub struct ProgramSpec {
    pub(crate) layer: LayerSpec,
    pub(crate) commands: Vec<CommandPattern>,
    pub(crate) variables: Vec<Word>,
    pub(crate) not_in: Vec<Entry>,
    pub(crate) gate: Gate,
}

#[derive(Clone, Debug)]
pub struct SwitchSpec {
    pub(crate) layer: LayerSpec,
    pub(crate) read: Vec<Entry>,
    pub(crate) connect: Vec<Entry>,
    pub(crate) http: Vec<HttpRule>,
    pub(crate) verbs: Vec<Word>,
}

#[derive(Clone, Debug, Default)]
pub struct ServerSpec {
    pub name: String,
    pub span: Range<usize>,
    pub origin: String,
    /// `None` if the table only narrows a server of a role or of the parent.
    pub place: Option<PlaceSpec>,
    pub tools: Option<Vec<String>>,
    pub read_only: Vec<String>,
    pub arguments: Vec<(String, Bound)>,
    pub timeout_secs: Option<u64>,
}

#[derive(Clone, Debug)]
pub enum PlaceSpec {
    Command(Vec<String>),
    Url(Box<HttpRule>),
}
