//! Executes one run of a task: starts it as a child, writes its input, and captures its output.

use std::io::{PipeWriter, Read, Write as _};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use agsh_base::error::describe;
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
use crate::run::client::{Launched, OutputStream};
use crate::run::environment::CallerEnv;
use crate::run::retry::{self, MAX_WAIT_FOR_ROOM, WaitBudget};
use crate::services::TransientError;

/// The limit on one run's standard output, all of which is kept in memory for later tasks.
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// The limit on one run's standard error. It leaves room for the log of a large build.
const MAX_ERROR_BYTES: u64 = 16 << 20;
/// How much of the end of standard error is kept.
const KEPT_ERROR_BYTES: usize = 4 << 10;
/// The wait for the services is long enough to outlast an upgrade.
const WAIT_BUDGET: WaitBudget = WaitBudget { for_room: MAX_WAIT_FOR_ROOM, for_services: Duration::from_mins(2) };

pub(crate) enum RunEvent {
    /// The start is being retried, for this reason.
    Delayed(String),
    /// The run has started, with this id.
    Started(String),
    Ended(Outcome),
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub exit_code: Option<u8>,
    pub output: String,
    pub errors: String,
    pub has_succeeded: bool,
    /// The run did not start, because the services were unavailable for too long.
    pub lacks_services: bool,
}

/// The state that all runs of a plan share.
pub(crate) struct Runner {
    home: Home,
    caller_env: CallerEnv,
    /// The number of runs that have started and not yet ended.
    live: AtomicUsize,
}

#[derive(Default)]
struct Captured {
    output: Vec<u8>,
    errors: String,
    /// A description of the output limit that the run exceeded, if any.
    exceeded_limit: Option<String>,
}

impl Runner {
    pub(crate) fn new(home: Home, caller_env: CallerEnv) -> Self {
        Self { home, caller_env, live: AtomicUsize::new(0) }
    }

    pub(crate) fn run(
        &self,
        task: &Task,
        item: Option<&str>,
        input: String,
        notify: &impl Fn(RunEvent),
    ) -> anyhow::Result<Outcome> {
        let (spawn, work) = child::request_for(task, item);
        for (key, value) in &spawn.scope {
            parse_label(&format!("{key}:{value}"))
                .map_err(|problem| anyhow!("its scope's {key} is unusable: {problem}"))?;
        }
        let launched = self.start(&spawn, notify)?;
        notify(RunEvent::Started(launched.run().to_string()));
        let control = launched.sandbox.control.try_clone()?;
        let captured = Mutex::new(Captured::default());
        let read = |stream, pipe: &mut dyn Read| {
            if let Err(exceeded_limit) = capture(stream, pipe, &captured) {
                lock(&captured).exceeded_limit = Some(exceeded_limit);
                // If this fails, the run has ended already.
                let _ = wire::send(&control, &FromCaller::Kill);
                // Keep draining the pipe. If it were closed, the command would die of SIGPIPE and would not be logged
                // as killed.
                let _ = std::io::copy(pipe, &mut std::io::sink());
            }
        };
        let write_input = move |mut stdin: PipeWriter| {
            let _ = stdin.write_all(input.as_bytes());
        };
        self.live.fetch_add(1, Ordering::Relaxed);
        let result = launched.pipe_to(&work, write_input, read);
        self.live.fetch_sub(1, Ordering::Relaxed);

        let exit_code = result?;
        let Captured { output, mut errors, exceeded_limit } = std::mem::take(&mut *lock(&captured));
        if let Some(exceeded_limit) = &exceeded_limit {
            errors = format!("{errors}\nit wrote over {exceeded_limit}, and was stopped; have it write to a file");
        }
        Ok(Outcome {
            exit_code: Some(exit_code),
            output: text::from_bytes(&output),
            errors,
            has_succeeded: exit_code == 0 && exceeded_limit.is_none(),
            lacks_services: false,
        })
    }

    fn start(&self, spawn: &Spawn, notify: &impl Fn(RunEvent)) -> anyhow::Result<Launched> {
        let on_error = |transient: &TransientError, left: &mut WaitBudget| {
            notify(RunEvent::Delayed(transient.to_string()));
            // While another task is live, wait without limit, because its end will free a slot.
            if self.live.load(Ordering::Relaxed) > 0 {
                left.for_room = WAIT_BUDGET.for_room;
            }
        };
        retry::until_started(WAIT_BUDGET, || Launched::child(spawn, &self.caller_env, &self.home), on_error)
    }
}

impl Outcome {
    pub(crate) fn not_started(error: &anyhow::Error) -> Self {
        let lacks_services =
            matches!(error.downcast_ref(), Some(TransientError::Unavailable(_) | TransientError::Silent(_)));
        Self { errors: describe(error.as_ref()), lacks_services, ..Self::default() }
    }
}

/// Reads `pipe` to its end into `captured`. If the output exceeds its limit, stops and returns a description of the
/// limit.
fn capture(stream: OutputStream, pipe: &mut dyn Read, captured: &Mutex<Captured>) -> Result<(), String> {
    let (limit, name) = match stream {
        OutputStream::Out => (MAX_OUTPUT_BYTES, "output"),
        OutputStream::Err => (MAX_ERROR_BYTES, "errors"),
    };
    let mut limited = (&mut *pipe).take(limit);
    if stream == OutputStream::Out {
        let mut output = Vec::new();
        let _ = limited.read_to_end(&mut output);
        lock(captured).output = output;
    } else {
        let mut tail = Tail(Vec::new());
        let _ = std::io::copy(&mut limited, &mut tail);
        lock(captured).errors += &text::from_bytes(&tail.0);
    }
    if pipe.read_exact(&mut [0]).is_ok() {
        return Err(format!("{} MiB of {name}", limit >> 20));
    }
    Ok(())
}

/// A writer that keeps only the last [`KEPT_ERROR_BYTES`].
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
