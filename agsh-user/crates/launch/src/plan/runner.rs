//! One run of a task: starts it as a child, feeds it, and keeps what it writes.

use std::io::{Read, Write as _};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use agsh_base::home::Home;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_ipc::control::FromCaller;
use agsh_ipc::launch::Spawn;
use agsh_sys::wire;
use anyhow::anyhow;

use crate::label::parse_label;
use crate::plan::child;
use crate::plan::definition::Task;
use crate::run::client::{Channel, Launched};
use crate::run::environment::CallerEnv;
use crate::run::retry::{self, MAX_WAIT_FOR_ROOM, Patience};
use crate::services::Obstacle;

/// Of one run's standard output, all of which is held for the tasks after it.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// Of its standard error. That is room for the log of a large build.
const MAX_ERROR_BYTES: u64 = 16 << 20;
/// Only the end of that is kept.
const KEPT_ERROR_BYTES: usize = 4 << 10;
/// Long enough for an upgrade of the services.
const PATIENCE: Patience = Patience { for_room: MAX_WAIT_FOR_ROOM, for_services: Duration::from_mins(2) };

pub(crate) enum News {
    /// Why it has not started yet.
    Delayed(String),
    Started(String),
    Ended(Outcome),
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub exit_code: Option<u8>,
    pub output: String,
    pub errors: String,
    pub has_succeeded: bool,
    /// It did not start, because the services stayed away.
    pub lacks_services: bool,
}

/// What the runs of a plan share.
pub(crate) struct Runner {
    home: Home,
    around: CallerEnv,
    /// Runs that have started and not ended.
    live: AtomicUsize,
}

#[derive(Default)]
struct Written {
    output: Vec<u8>,
    errors: String,
    /// The limit that it went over.
    excess: Option<String>,
}

impl Runner {
    pub(crate) fn new(home: Home, around: CallerEnv) -> Self {
        Self { home, around, live: AtomicUsize::new(0) }
    }

    pub(crate) fn run(
        &self,
        task: &Task,
        item: Option<&str>,
        input: String,
        tell: &impl Fn(News),
    ) -> anyhow::Result<Outcome> {
        let (spawn, work) = child::request_for(task, item);
        for (key, value) in &spawn.scope {
            parse_label(&format!("{key}:{value}"))
                .map_err(|problem| anyhow!("its scope's {key} is unusable: {problem}"))?;
        }
        let launched = self.start(&spawn, tell)?;
        tell(News::Started(launched.run().to_string()));
        let control = launched.sandbox.control.try_clone()?;
        let written = Mutex::new(Written::default());
        let read = |channel, pipe: &mut dyn Read| {
            if let Err(excess) = keep(channel, pipe, &written) {
                lock(&written).excess = Some(excess);
                // If this fails, the run has ended already.
                let _ = wire::send(&control, &FromCaller::Kill);
                // With its pipe closed, the command would end by SIGPIPE, and not be logged as killed.
                let _ = std::io::copy(pipe, &mut std::io::sink());
            }
        };
        self.live.fetch_add(1, Ordering::Relaxed);
        let ran = launched.pipe_to(&work, move |mut stdin| drop(stdin.write_all(input.as_bytes())), read);
        self.live.fetch_sub(1, Ordering::Relaxed);

        let exit_code = ran?;
        let Written { output, mut errors, excess } = std::mem::take(&mut *lock(&written));
        if let Some(excess) = &excess {
            errors = format!("{errors}\nit wrote over {excess}, and was stopped; have it write to a file");
        }
        Ok(Outcome {
            exit_code: Some(exit_code),
            output: text::from_bytes(&output),
            errors,
            has_succeeded: exit_code == 0 && excess.is_none(),
            lacks_services: false,
        })
    }

    fn start(&self, spawn: &Spawn, tell: &impl Fn(News)) -> anyhow::Result<Launched> {
        let on_obstacle = |obstacle: &Obstacle, left: &mut Patience| {
            tell(News::Delayed(obstacle.to_string()));
            // The end of another task will make room, however long that takes.
            if self.live.load(Ordering::Relaxed) > 0 {
                left.for_room = PATIENCE.for_room;
            }
        };
        retry::until_started(PATIENCE, || Launched::child(spawn, &self.around, &self.home), on_obstacle)
    }
}

impl Outcome {
    pub(crate) fn not_started(error: &anyhow::Error) -> Self {
        let lacks_services = matches!(error.downcast_ref(), Some(Obstacle::Unavailable(_) | Obstacle::Silent(_)));
        Self { errors: agsh_base::error::describe(error.as_ref()), lacks_services, ..Self::default() }
    }
}

/// Reads to the end of `pipe`, or to the limit that it then names.
fn keep(channel: Channel, pipe: &mut dyn Read, written: &Mutex<Written>) -> Result<(), String> {
    let (limit, name) = match channel {
        Channel::Out => (MAX_OUTPUT_BYTES, "output"),
        Channel::Err => (MAX_ERROR_BYTES, "errors"),
    };
    let mut within = (&mut *pipe).take(limit);
    if channel == Channel::Out {
        let mut output = Vec::new();
        let _ = within.read_to_end(&mut output);
        lock(written).output = output;
    } else {
        let mut tail = Tail(Vec::new());
        let _ = std::io::copy(&mut within, &mut tail);
        lock(written).errors += &text::from_bytes(&tail.0);
    }
    if pipe.read_exact(&mut [0]).is_ok() {
        return Err(format!("{} MiB of {name}", limit >> 20));
    }
    Ok(())
}

/// The last [`KEPT_ERROR_BYTES`] of what is written to it.
struct Tail(Vec<u8>);

impl std::io::Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(KEPT_ERROR_BYTES));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
