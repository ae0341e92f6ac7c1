//! The state that all the steps of learning share.

use agsh_policy::{Evaluator, Kind, Pattern, SealedManifest};

use crate::trace::Trace;

pub(crate) struct Learner<'a> {
    pub trace: &'a Trace,
    /// The manifest that the run was started with.
    pub original: Evaluator,
    /// What the new manifest has without any rule of its own: the roles that it extends, and agsh's built-in rules.
    pub baseline: Evaluator,
}

pub(crate) fn has_rule(sealed: &SealedManifest, kind: Kind, pattern: &Pattern) -> bool {
    sealed.lists.iter().any(|list| list.kind == kind && list.patterns().any(|known| known == pattern))
}

impl Learner<'_> {
    pub(crate) fn original(&self) -> &SealedManifest {
        self.original.sealed()
    }

    /// Formats a pattern for a manifest, with `${workspace}` or `~` in place of those directories.
    pub(crate) fn format_pattern(&self, pattern: &Pattern) -> String {
        let text = pattern.to_string();
        for (variable, root) in [("${workspace}", &self.original().workspace), ("~", &self.original().home)] {
            let rest = text.strip_prefix(&Pattern::literal(root).to_string());
            if let Some(rest) =
                rest.filter(|rest| root.parent().is_some() && (rest.is_empty() || rest.starts_with('/')))
            {
                return format!("{variable}{rest}");
            }
        }
        text
    }
}
