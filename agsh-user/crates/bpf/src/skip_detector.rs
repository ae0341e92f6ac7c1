//! Detects that the kernel has skipped a program on a `security_*` function, or that it has become able to.

use std::collections::BTreeMap;
use std::os::fd::{AsFd as _, OwnedFd};
use std::path::PathBuf;

use agsh_base::atomic_file;
use agsh_base::error::{Context as _, Result};
use agsh_base::home::Home;
use agsh_sys::bpf;
use aya::programs::links::{FdLink, PinnedLink};

use crate::load::Pins;
use crate::preemption::Preemption;

/// The format version of the file that stores the counts.
const FORMAT: u32 = 1;

/// How many times the kernel has skipped each program, by program id. Programs that were never skipped are left out.
type Counts = BTreeMap<u32, u64>;

pub struct SkipDetector {
    /// The watched programs by id, each with the name of its hook.
    programs: BTreeMap<u32, (String, OwnedFd)>,
    /// The preemption model at the last [`Self::reset`], or when watching began.
    model: Option<&'static str>,
    /// The skips that have already been handled. They are stored in `file`, so that they outlast a restart.
    counts: Counts,
    file: PathBuf,
}

impl SkipDetector {
    pub fn new(home: &Home) -> Self {
        let file = home.runtime.join("skipped.json");
        // Without the file, every skip counts as new.
        let counts = atomic_file::load(&file, FORMAT).unwrap_or_default();
        Self { programs: BTreeMap::new(), model: None, counts, file }
    }

    /// Starts to watch every program that is pinned now, whichever build it belongs to.
    pub fn watch_pinned(&mut self, home: &Home) -> Result<()> {
        for pin in Pins::of(home).links()? {
            let link = PinnedLink::from_pin(&pin).context(format_args!("cannot open {}", pin.display()))?;
            let id = FdLink::from(link).info().context(format_args!("cannot look at {}", pin.display()))?.program_id();
            let program =
                bpf::open_program(id).context(format_args!("cannot open the program of {}", pin.display()))?;
            self.programs.insert(id, (pin.file_name().unwrap_or_default().display().to_string(), program));
        }
        if self.model.is_none() && !self.programs.is_empty() {
            self.model = Preemption::safe_model().ok();
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.programs.is_empty()
    }

    /// Says why the hooks cannot be relied on, if anything has gone wrong since the last [`Self::reset`].
    pub fn fault(&self) -> Option<String> {
        if self.is_empty() {
            return None;
        }
        match (self.model, Preemption::safe_model()) {
            (_, Err(why)) => return Some(why),
            // The kernel passes through full preemption on the way between any two models.
            (before, Ok(now)) if before != Some(now) => return Some(format!("the preemption model changed to {now}")),
            _ => {}
        }
        let counts = match self.count() {
            Ok(counts) => counts,
            Err(error) => return Some(error.to_string()),
        };
        let (id, _) = counts.iter().find(|(id, count)| self.counts.get(id) != Some(count))?;
        Some(format!("the kernel skipped the program for {}, and allowed that call", self.programs[id].0))
    }

    /// Marks all skips so far as handled, and the current model as expected. It fails for as long as the kernel can
    /// skip a program.
    pub fn reset(&mut self) -> Result<(), String> {
        self.model = Some(Preemption::safe_model()?);
        self.counts = self.count().map_err(|error| error.to_string())?;
        if let Err(error) = atomic_file::store(&self.file, FORMAT, &self.counts) {
            tracing::warn!("{error}");
        }
        Ok(())
    }

    fn count(&self) -> Result<Counts> {
        let mut counts = Counts::new();
        for (&id, (hook, program)) in &self.programs {
            let count = bpf::recursion_misses(program.as_fd())
                .context(format_args!("cannot ask whether {hook} was skipped"))?;
            if count > 0 {
                counts.insert(id, count);
            }
        }
        Ok(counts)
    }
}
