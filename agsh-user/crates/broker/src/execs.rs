//! Joins the details of an `execve` to its event. The kernel reports them in a record of their own, just before.

use std::collections::BTreeMap;

use agsh_api::proto::{Ancestor, Exec, ExecOutside, Process};
use agsh_base::text;
use agsh_common::event::Record;
use agsh_common::exec::Details;
use agsh_policy::Mounts;
use zerocopy::FromBytes as _;

/// How many of a run's processes are remembered. Beyond that, half are forgotten.
const MAX_PROCESSES: usize = 1024;

/// What is known of one run's recent execs.
#[derive(Default)]
pub(crate) struct Execs {
    /// By pid, the details whose event has not come yet.
    pending: BTreeMap<u32, Exec>,
    /// By pid, when the process last executed a program, and that program's path.
    programs: BTreeMap<u32, (u64, String)>,
}

impl Execs {
    pub(crate) fn add_details(&mut self, record: &Record, name: &[u8], mounts: &Mounts) {
        let Some((details, place, mut exec)) = parse(name) else { return };
        if record.flags & Record::CUT == 0 {
            let aliases = mounts.aliases(record.detail, &path_in_file_system(place));
            exec.cwd = aliases.first().map(text::from_os).unwrap_or_default();
        }
        // A process that has only forked runs the program of the nearest ancestor that has not.
        let program = details.ancestors.iter().zip(&exec.ancestry).find_map(|(reported, ancestor)| {
            let (time, path) = self.programs.get(&ancestor.pid)?;
            (*time >= reported.started_nanos).then_some((ancestor.name.clone(), path.clone()))
        });
        if let Some((parent, (name, path))) = exec.ancestry.first_mut().zip(program)
            && parent.name == name
        {
            parent.path = path;
        }
        if self.pending.len() == MAX_PROCESSES {
            self.pending.clear();
        }
        self.pending.insert(record.pid, exec);
    }

    /// Returns the details for the event of an exec. `program` is its path, if it was allowed.
    pub(crate) fn take(&mut self, record: &Record, program: Option<&str>) -> Option<Box<Exec>> {
        if let Some(program) = program {
            if self.programs.len() == MAX_PROCESSES {
                self.forget_leaves();
            }
            self.programs.insert(record.pid, (record.time_nanos, program.into()));
        }
        self.pending.remove(&record.pid).map(Box::new)
    }

    /// Keeps the oldest processes, which are the agent and its shells, and the newest.
    fn forget_leaves(&mut self) {
        let mut times: Vec<_> = self.programs.values().map(|(time, _)| *time).collect();
        times.sort_unstable();
        let middle = times[times.len() / 4]..=times[times.len() * 3 / 4];
        self.programs.retain(|_, (time, _)| !middle.contains(time));
    }
}

/// Converts a record's path, which has the leaf first.
pub(crate) fn path_in_file_system(name: &[u8]) -> Vec<u8> {
    let mut path = Vec::with_capacity(name.len());
    for component in name.rsplit(|&byte| byte == b'/').filter(|component| !component.is_empty()) {
        path.push(b'/');
        path.extend_from_slice(component);
    }
    path
}

pub(crate) fn up_to_nul(bytes: &[u8]) -> String {
    text::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}

pub(crate) fn outside(record: &Record, name: &[u8]) -> Option<ExecOutside> {
    let (_, path, exec) = parse(name)?;
    Some(ExecOutside {
        process: Some(Process { pid: record.pid, name: up_to_nul(&record.process_name) }),
        target: up_to_nul(path),
        refused: record.flags & Record::DENIED != 0,
        exec: Some(Box::new(exec)),
    })
}

/// Also returns the first part of the text.
fn parse(name: &[u8]) -> Option<(Details, &[u8], Exec)> {
    let (details, rest) = Details::read_from_prefix(name).ok()?;
    let (place, mut arguments) = rest.split_at_checked(details.place_len as usize)?;
    let truncated = details.is_whole == 0;
    if truncated {
        // A part of a credential would not be recognized.
        let end = arguments.iter().rposition(|byte| *byte == 0 || byte.is_ascii_whitespace());
        arguments = &arguments[..end.map_or(0, |end| end + 1)];
    }
    let words = arguments.split_inclusive(|&byte| byte == 0).map(up_to_nul);
    let ancestors = details.ancestors.iter().map_while(|ancestor| {
        let pid = u32::try_from(ancestor.pid).ok().filter(|&pid| pid != 0)?;
        Some(Ancestor { pid, name: up_to_nul(&ancestor.name), path: String::new() })
    });
    let exec = Exec { command: words.collect(), truncated, cwd: String::new(), ancestry: ancestors.collect() };
    Some((details, place, exec))
}
