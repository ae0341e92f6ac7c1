//! The environment of the programs that the worker starts. It exists only in the worker's memory, so that no value is
//! written to disk.

use std::collections::BTreeMap;
use std::ffi::{CString, NulError, OsStr, OsString};
use std::os::unix::ffi::OsStrExt as _;
use std::sync::Mutex;

use agsh_base::sync::lock;
use agsh_jobs::job::Failure;

/// The limit on the total size of names and values. With the usual stack limit, exec accepts 2 MiB for the environment
/// and the arguments together.
const MAX_BYTES: usize = 1 << 20;

pub(crate) struct Environment(Mutex<BTreeMap<OsString, OsString>>);

impl Environment {
    pub(crate) fn new(variables: impl Iterator<Item = (OsString, OsString)>) -> Self {
        Self(Mutex::new(variables.collect()))
    }

    /// Returns the `PATH` of a program that has the variables `own` on top of these.
    pub(crate) fn path(&self, own: &BTreeMap<String, String>) -> OsString {
        own.get("PATH")
            .map(OsString::from)
            .or_else(|| lock(&self.0).get(OsStr::new("PATH")).cloned())
            .unwrap_or_default()
    }

    /// Returns the environment of a program that has the variables `own` on top of these.
    pub(crate) fn for_exec(&self, own: &BTreeMap<String, String>) -> Result<Vec<CString>, NulError> {
        let mut variables = lock(&self.0).clone();
        variables.extend(own.iter().map(|(name, value)| (name.into(), value.into())));
        variables.iter().map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())).collect()
    }

    /// Sets the variable `name`, or removes it if `value` is `None`.
    pub(crate) fn set(&self, name: &str, value: Option<String>) -> Result<(), Failure> {
        let mut variables = lock(&self.0);
        let Some(value) = value else {
            variables.remove(OsStr::new(name));
            return Ok(());
        };
        let others = variables.iter().filter(|(other, _)| *other != name);
        let other_bytes: usize = others.map(|(name, value)| name.len() + value.len()).sum();
        if other_bytes + name.len() + value.len() > MAX_BYTES {
            return Err(Failure::new(format!("the environment would be over its limit of {MAX_BYTES} bytes")));
        }
        variables.insert(name.into(), value.into());
        Ok(())
    }
}
