//! The text forms of a policy. Parses manifests, roles, guards and `host.toml`, and writes the canonical form.

pub(crate) mod canonical;
pub(crate) mod document;
pub(crate) mod expand;
pub mod groups;
pub(crate) mod layer_tables;
pub(crate) mod layers;
pub mod roles;
pub(crate) mod server_tables;
pub(crate) mod source;
pub(crate) mod specs;
pub(crate) mod tables;
pub(crate) mod values;
