//! Looks for signs that the kernel has skipped a program on a `security_*` function, or now could.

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

/// The version of the file.
const FORMAT: u32 = 1;

/// How often each program that was ever skipped has been, by its id.
type Counts = BTreeMap<u32, u64>;

pub struct Skips {
    /// By id, each with the name of its hook.
    programs: BTreeMap<u32, (String, OwnedFd)>,
    /// The model and the counts that have been dealt with. The counts outlast the services, in `file`.
    model: Option<&'static str>,
    counts: Counts,
    file: PathBuf,
}

impl Skips {
    pub fn new(home: &Home) -> Self {
        let file = home.runtime.join("skipped.json");
        // Without the file, every skip is new.
        let counts = atomic_file::load(&file, FORMAT).unwrap_or_default();
        Self { programs: BTreeMap::new(), model: None, counts, file }
    }

    /// Adds the programs that are pinned now, whichever build they are of.
    pub fn follow(&mut self, home: &Home) -> Result<()> {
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

    pub fn is_idle(&self) -> bool {
        self.programs.is_empty()
    }

    /// Why the hooks cannot be relied on, if anything has happened since the last [`Self::settle`].
    pub fn fault(&self) -> Option<String> {
        if self.is_idle() {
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

    /// Takes what has happened so far as dealt with. It fails for as long as the kernel can skip a program.
    pub fn settle(&mut self) -> Result<(), String> {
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
