//! Finds out whether the kernel can interrupt a BPF program to run another task.
//!
//! If it can, a second task may enter a program on a `security_*` function while the first is still in it. The kernel
//! then skips the program and allows the call. Under the preemption models `none` and `voluntary` that cannot happen.
//!
//! A kernel with `PREEMPT_DYNAMIC` shows its model in debugfs, but debugfs may not be mounted, and lockdown closes it
//! under Secure Boot. So a small BPF program reads the kernel's own variable.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::sync::OnceLock;

use agsh_base::error::{Context as _, Error, Result};
use agsh_ipc::kernel;

use crate::btf::Btf;
use crate::query::{LoadedQuery, Query};

const VARIABLE: &str = "preempt_dynamic_mode";
const SAFE_MODELS: [&str; 2] = ["none", "voluntary"];
const OTHER_MODELS: [&str; 2] = ["full", "lazy"];
/// The name for the model of a kernel that was built without preemption, which cannot be changed at run time.
const BUILT_WITHOUT_PREEMPTION: &str = "none or voluntary, as built";

pub(crate) enum Preemption {
    /// The model was chosen when the kernel was built.
    Fixed { model: &'static str },
    /// `reader` is a program that returns the kernel's variable, and `values` gives the model for each value.
    Dynamic { reader: LoadedQuery, values: Vec<(u32, &'static str)> },
}

impl Preemption {
    /// Returns the current model if it is known to be safe, and otherwise the reason why not.
    pub(crate) fn safe_model() -> Result<&'static str, String> {
        let unknown = |why: Error| format!("the preemption model is not known: {why}");
        match Self::get().and_then(Self::model).map_err(unknown)? {
            model if model == BUILT_WITHOUT_PREEMPTION || SAFE_MODELS.contains(&model) => Ok(model),
            model => Err(format!("the preemption model is {model}, under which the kernel can skip a hook")),
        }
    }

    /// Finds out how this kernel's model is set. Reading the kernel's symbols is slow, so the first success is cached.
    fn get() -> Result<&'static Self> {
        static KNOWN: OnceLock<Preemption> = OnceLock::new();
        if let Some(known) = KNOWN.get() {
            return Ok(known);
        }
        let build = fs::read_to_string("/proc/sys/kernel/version").context("cannot read the kernel's version")?;
        let found = match fixed_model(&build) {
            Some(model) => Self::Fixed { model },
            None => Self::dynamic()?,
        };
        Ok(KNOWN.get_or_init(|| found))
    }

    fn dynamic() -> Result<Self> {
        let bytes = kernel::read_btf()?;
        let btf = Btf::of_kernel(&bytes)?;
        let value = |model: &'static str| Some((btf.enumerator(&format!("preempt_dynamic_{model}"))?, model));
        let values = SAFE_MODELS.into_iter().chain(OTHER_MODELS).filter_map(value).collect();
        let symbols = File::open("/proc/kallsyms").context("cannot open /proc/kallsyms")?;
        let query = Query::constant(address_of_variable(BufReader::new(symbols))?).read(0, 4);
        let reader = query.load().context("cannot load the program that reads it")?;
        Ok(Self::Dynamic { reader, values })
    }

    fn model(&self) -> Result<&'static str> {
        match self {
            Self::Fixed { model } => Ok(model),
            Self::Dynamic { reader, values } => {
                let now = reader.ask().context(format_args!("cannot read {VARIABLE}"))?;
                let known = values.iter().find(|(value, _)| *value == now).map(|(_, model)| *model);
                known.ok_or_else(|| Error::new(format!("{VARIABLE} is {}", now.cast_signed())))
            }
        }
    }
}

/// Returns the model that was fixed at build time, or `None` if it may be chosen at run time. `build` is the output of
/// `uname -v`, which names any preemption that was built in.
fn fixed_model(build: &str) -> Option<&'static str> {
    match build.split_whitespace().rfind(|word| word.starts_with("PREEMPT")) {
        // The kernel truncates the text at 64 bytes. `PREEMPT` would come right after `SMP`, so its absence counts only
        // if another complete word is there.
        None if build.split_once(" SMP ").is_some_and(|(_, rest)| rest.trim().contains(' ')) => {
            Some(BUILT_WITHOUT_PREEMPTION)
        }
        None | Some("PREEMPT_DYNAMIC") => None,
        Some("PREEMPT_RT") => Some("real-time"),
        Some(_) => Some("full or lazy"),
    }
}

fn address_of_variable(symbols: impl BufRead) -> Result<u64> {
    for line in symbols.lines() {
        let line = line.context("cannot read /proc/kallsyms")?;
        let Some(rest) = line.strip_suffix(VARIABLE).filter(|rest| rest.ends_with(' ')) else { continue };
        return match rest.split(' ').next().and_then(|address| u64::from_str_radix(address, 16).ok()) {
            Some(address @ 1..) => Ok(address),
            _ => Err(Error::new("/proc/kallsyms hides addresses, by kernel.kptr_restrict=2 or a lack of CAP_SYSLOG")),
        };
    }
    Err(Error::new(format!("/proc/kallsyms lacks {VARIABLE}, as it does without CONFIG_KALLSYMS_ALL")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kernel_that_was_built_without_preemption_is_safe_by_its_version() {
        let cases = [
            ("#1017-Ubuntu SMP Tue Oct  6 12:00:00 UTC 2026", Some(BUILT_WITHOUT_PREEMPTION)),
            ("#45~22.04.1-Ubuntu SMP PREEMPT_DYNAMIC Wed Sep 11 15:25:05 UTC 2", None),
            ("#1 SMP PREEMPT Debian 7.0.4-1 (2026-05-01)", Some("full or lazy")),
            ("#1 SMP PREEMPT_RT Debian 6.12.9-1 (2025-01-10)", Some("real-time")),
            // These may have been truncated before `PREEMPT`.
            ("#1-a-very-long-name-that-a-builder-chose-for-this-kernel SMP PRE", None),
            ("#1-a-very-long-name-that-a-builder-chose-for-this-kernel-to-have", None),
        ];
        for (build, model) in cases {
            assert_eq!(fixed_model(build), model, "{build}");
        }
    }

    #[test]
    fn the_variable_is_found_by_its_whole_name_and_never_at_a_hidden_address() {
        let find = |symbols: &str| address_of_variable(symbols.as_bytes()).map_err(|error| error.to_string());
        let others = "ffffffff81000000 T old_preempt_dynamic_mode\nffffffffc0000000 d preempt_dynamic_mode\t[module]\n";
        assert_eq!(find(&format!("{others}ffffffff82a5c1d0 D preempt_dynamic_mode\n")), Ok(0xffff_ffff_82a5_c1d0));
        assert!(find(others).unwrap_err().contains("CONFIG_KALLSYMS_ALL"));
        assert!(find("0000000000000000 D preempt_dynamic_mode\n").unwrap_err().contains("kptr_restrict"));
    }
}
