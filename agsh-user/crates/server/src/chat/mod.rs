//! TODO: describe this module.

pub(crate) mod ag_ui;
pub(crate) mod turn;
pub(crate) mod waiting;
