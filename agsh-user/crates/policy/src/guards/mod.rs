//! TODO: describe this module.

pub mod groups;
pub(crate) mod split;
pub(crate) mod survey;
