//! Things that are slow to make, kept in the user's cache directory.

use std::env;
use std::fs::{self, File, TryLockError};
use std::hash::{DefaultHasher, Hash, Hasher as _};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};

use crate::process::{Run as _, command, progress};

/// Written last, so that an entry whose making was cut short is made again.
const COMPLETE: &str = ".complete";

pub struct Cache {
    directory: PathBuf,
}

impl Cache {
    pub fn open() -> Result<Self> {
        let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
        let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
        Self::at(&base.join("agsh"))
    }

    fn at(directory: &Path) -> Result<Self> {
        fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
        // A guest resolves these paths under another root, where an absolute link would lead astray.
        Ok(Self { directory: directory.canonicalize()? })
    }

    /// The directory that `make` filled from `inputs`, now or earlier.
    ///
    /// It is made in place rather than renamed into it, because a virtual environment records its own path.
    pub fn entry(&self, name: &str, inputs: impl Hash, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let mut hasher = DefaultHasher::new();
        inputs.hash(&mut hasher);
        let entry = self.directory.join(format!("{name}-{:016x}", hasher.finish()));
        if entry.join(COMPLETE).exists() {
            return Ok(entry);
        }
        let _lock = self.lock(name)?;
        if !entry.join(COMPLETE).exists() {
            if entry.exists() {
                fs::remove_dir_all(&entry).with_context(|| format!("cannot remove {}", entry.display()))?;
            }
            fs::create_dir(&entry).with_context(|| format!("cannot create {}", entry.display()))?;
            make(&entry).with_context(|| format!("cannot make {}", entry.display()))?;
            fs::write(entry.join(COMPLETE), "")?;
        }
        Ok(entry)
    }

    /// Where a package of conda-forge's is installed, without what it depends on.
    pub fn conda(&self, name: &str, package: &str) -> Result<PathBuf> {
        let entry = self.entry(name, package, |entry| {
            let mut create = command("micromamba");
            create.args([
                "create",
                "--yes",
                "--no-deps",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--prefix",
            ]);
            create.arg(entry.join("prefix")).arg(package).run()
        })?;
        Ok(entry.join("prefix"))
    }

    /// Keeps others who ask for `name` waiting until the file is dropped.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.directory.join(format!("{name}.lock"));
        let file = File::create(&path).with_context(|| format!("cannot create {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                progress(format_args!("Waiting for another xtask, which is busy with {name}"));
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => return Err(error).context(format!("cannot lock {}", path.display())),
        }
        Ok(file)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use anyhow::bail;

    use super::*;

    fn with_cache(name: &str, test: impl FnOnce(&Cache)) {
        let directory = env::temp_dir().join(format!("xtask-{name}-{}", std::process::id()));
        test(&Cache::at(&directory).unwrap());
        fs::remove_dir_all(directory).unwrap();
    }

    #[test]
    fn an_entry_is_made_once_for_each_input() {
        with_cache("once", |cache| {
            let calls = AtomicU32::new(0);
            let make = |_: &Path| {
                calls.fetch_add(1, Ordering::Relaxed);
                Ok(())
            };
            std::thread::scope(|scope| {
                for input in [1, 1, 1, 2, 2, 2] {
                    scope.spawn(move || cache.entry("thing", input, make).unwrap());
                }
            });
            assert_eq!(calls.into_inner(), 2);
        });
    }

    #[test]
    fn a_half_made_entry_is_made_again_from_nothing() {
        with_cache("half", |cache| {
            let interrupted = cache.entry("thing", 1, |entry| {
                fs::write(entry.join("half"), "")?;
                bail!("the download broke off")
            });
            assert!(interrupted.is_err());
            let entry = cache.entry("thing", 1, |entry| Ok(fs::write(entry.join("whole"), "")?)).unwrap();
            assert!(entry.join("whole").exists() && !entry.join("half").exists());
        });
    }
}
