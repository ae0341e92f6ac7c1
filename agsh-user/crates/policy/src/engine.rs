//! `[engine]`: the rights of a run's own command, where those are not the run's.

use crate::sealed::SealedManifest;

impl SealedManifest {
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
