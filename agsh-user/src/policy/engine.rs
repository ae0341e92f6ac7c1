//! `[engine]`: the rights of a run's own command, where those are not the run's.

use super::document::Body;
use super::error::Error;
use super::roles::Roles;
use super::sealed::Sealed;
use super::source::Source;
use crate::home::Home;

/// What an engine's manifest is made of: `base`, the denies and the environment of `files`, and their
/// `[engine]` tables. `None` if they have none.
pub(super) fn files(files: &[(Source, Body)], home: &Home) -> Result<Option<Vec<(Source, Body)>>, Error> {
    if files.iter().all(|(_, body)| body.engine.is_none()) {
        return Ok(None);
    }
    let mut base = Roles::default();
    base.add("base", home, &Error::Invalid)?;
    let inherited = files.iter().map(|(source, body)| {
        let lists = body.lists.clone().into_iter().filter(|(kind, _)| !kind.grants()).collect();
        (source.clone(), Body { lists, env_pass: body.env_pass.clone(), ..Body::default() })
    });
    let own = files.iter().filter_map(|(source, body)| Some((source.clone(), *body.engine.clone()?)));
    Ok(Some(base.files.into_iter().chain(inherited).chain(own).collect()))
}

impl Sealed {
    #[must_use]
    pub fn without_engine(&self) -> Self {
        Self { engine: None, ..self.clone() }
    }

    /// The manifest of the cage that its command runs in. The verbs that are called from there are this run's.
    pub fn for_engine(&self) -> Option<Self> {
        let engine = self.engine.as_deref()?.clone();
        let (limits, model, recording) = (self.limits.clone(), self.model.clone(), self.recording);
        Some(Self { limits, model, recording, verbs: Vec::new(), engine: None, ..engine })
    }
}
