//! The state that all the steps of learning share.

use agsh_policy::{Evaluator, Kind, Pattern, SealedManifest};

use crate::trace::Trace;

struct Teacher<'a> {
    pub trace: &'a Trace,
    /// The run's own manifest.
    pub own: Evaluator,
    /// What the roles of the new one give, with agsh's own rules.
    pub given: Evaluator,
}

fn has_rule(sealed: &SealedManifest, kind: Kind, pattern: &Pattern) -> bool {
    sealed.lists.iter().any(|list| list.kind == kind && list.patterns().any(|own| own == pattern))
}

impl Teacher<'_> {
    pub(crate) fn own(&self) -> &SealedManifest {
        self.own.sealed()
    }

    /// A pattern as a person would write it.
    pub(crate) fn spell(&self, pattern: &Pattern) -> String {
        let text = pattern.to_string();
        for (variable, root) in [("${workspace}", &self.own().workspace), ("~", &self.own().home)] {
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
