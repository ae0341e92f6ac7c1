//! TODO: describe this module.

pub(crate) mod ag_ui;
pub(crate) mod parked;
pub(crate) mod turn;
