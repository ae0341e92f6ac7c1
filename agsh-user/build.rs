//! Computes the build id: a hash of all the source, which every binary of one build carries.
//!
//! It is computed in this package, which is built last, so that a new id rebuilds no library.

use std::error::Error;
use std::hash::{DefaultHasher, Hash as _, Hasher as _};
use std::path::Path;

const SOURCES: [&str; 5] = [".", "../Cargo.lock", "../agsh-common", "../agsh-ebpf", "../policies"];

fn main() -> Result<(), Box<dyn Error>> {
    // The id tells builds apart after a partial upgrade. It is no defence against forgery, so any hash will do.
    let mut hasher = DefaultHasher::new();
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        hash_tree(Path::new(source), &mut hasher)?;
    }
    println!("cargo::rustc-env=AGSH_BUILD_ID={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> std::io::Result<()> {
    if path.is_file() {
        (path, std::fs::read(path)?).hash(hasher);
    } else if path.is_dir() {
        let mut entries =
            std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
        entries.sort();
        for entry in entries {
            hash_tree(&entry, hasher)?;
        }
    }
    Ok(())
}
