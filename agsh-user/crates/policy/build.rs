//! Generates the lists of shipped roles and guards.

use std::error::Error;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(std::env::var_os("OUT_DIR").ok_or("cargo did not set OUT_DIR")?);
    list_policies("../../../policies", &out.join("roles.rs"))?;
    list_policies("../../../policies/guards", &out.join("guards.rs"))
}

/// Embeds each file of a directory, so that a new role or group of guards needs no code.
fn list_policies(directory: &str, list: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={directory}");
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let path = entry?.path();
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".toml"));
        if let Some(name) = name
            && name != "host"
        {
            files.push(format!("({name:?}, {:?})", std::fs::read_to_string(&path)?));
        }
    }
    files.sort();
    Ok(std::fs::write(list, format!("&[{}]", files.join(", ")))?)
}
