//! Runs jq filters. A filter can loop or allocate without bound, so each runs in its own process, which has an empty
//! environment, cannot open files, and has CPU and memory limits. The filter is parsed there too, and never in the
//! broker.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt as _;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use agsh_api::async_wire;
use agsh_base::binary::Binary;
use agsh_base::sync::lock;
use agsh_base::text;
use agsh_sys::wire;
use jaq_core::data::JustLut;
use jaq_core::load::{self, Arena, File, Loader};
use jaq_core::{Compiler, Ctx, Vars};
use jaq_json::Val;
use nix::sys::resource::{Resource, setrlimit};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::context::Context;
use crate::failure::Failure;
use crate::fan_out::MAX_STEP_OUTPUT_BYTES;
use crate::results::cut;

/// The argument that makes `agsh-broker` run one filter and exit.
pub const ARGUMENT: &str = "jq";
/// The CPU limit, unless the manifest's limit for a call is lower. A filter over the largest input takes about a
/// second.
const MAX_CPU_SECONDS: u64 = 10;
const MAX_MEMORY_BYTES: u64 = 512 << 20;
/// The limit on values in the output. Small values use far more of the broker's memory than their JSON size suggests.
const MAX_VALUES: usize = 250_000;
/// The limit on the output's nesting. With the enclosing messages, it stays under the 128 levels that JSON parsers
/// accept.
const MAX_DEPTH: usize = 64;
/// Builtins that are disabled because they access something other than the filter's input and output.
const DISABLED_BUILTINS: [&str; 9] =
    ["env", "halt", "halt_error", "debug", "debug_empty", "stderr", "stderr_empty", "input", "inputs"];

/// Limits concurrent filters across all runs, which bounds their total memory.
static GLOBAL_PERMITS: Semaphore = Semaphore::const_new(4);
/// A filter takes one of its user's permits first, so that one user can never hold all the global permits.
static PERMITS_BY_USER: Mutex<BTreeMap<u32, Arc<Semaphore>>> = Mutex::new(BTreeMap::new());
const MAX_FILTERS_PER_USER: usize = 2;

#[derive(Serialize, Deserialize)]
struct FilterRequest<V> {
    filter: String,
    /// If there are no inputs, the filter is only compiled.
    inputs: Vec<V>,
    cpu_seconds: u64,
    memory_bytes: u64,
}

/// Runs `filter` in a child process. Returns its output if there is exactly one, and otherwise an array of its outputs.
/// With no `input`, this only checks that the filter compiles.
pub(super) async fn run(context: &Context, filter: &str, input: Option<Value>) -> Result<Value, Failure> {
    let limits = context.evaluator().sealed().limits.clone();
    let cpu_seconds = limits.call_cpu_time_secs.unwrap_or(u64::MAX).min(MAX_CPU_SECONDS);
    let memory_bytes = limits.call_memory.unwrap_or(u64::MAX).min(MAX_MEMORY_BYTES);
    let request =
        FilterRequest { filter: filter.into(), inputs: input.into_iter().collect(), cpu_seconds, memory_bytes };
    let user_permits = Arc::clone(
        lock(&PERMITS_BY_USER)
            .entry(context.record.uid)
            .or_insert_with(|| Arc::new(Semaphore::new(MAX_FILTERS_PER_USER))),
    );
    let _user_permit = user_permits.acquire().await;
    let _global_permit = GLOBAL_PERMITS.acquire().await;
    let start = || {
        let (socket, child_socket) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0(Binary::Broker.name()).arg(ARGUMENT).env_clear().kill_on_drop(true);
        command.stdin(OwnedFd::from(child_socket)).stdout(Stdio::null()).stderr(Stdio::null());
        std::io::Result::Ok((tokio::net::UnixStream::from_std(socket)?, command.spawn()?))
    };
    let (mut socket, mut child) = start().map_err(|error| Failure::Error(format!("cannot start jq: {error}")))?;
    let answer = async {
        async_wire::send_async(&mut socket, &request).await?;
        async_wire::receive_async::<Result<Vec<Value>, String>>(&mut socket).await
    };
    let answer = answer.await;
    drop(socket);
    let signal = child.wait().await.ok().and_then(|status| status.signal());
    match answer {
        Ok(Ok(mut outputs)) => Ok(if outputs.len() == 1 { outputs.swap_remove(0) } else { outputs.into() }),
        Ok(Err(detail)) => Err(Failure::Quoting { message: "jq".into(), detail }),
        Err(_) if signal == Some(libc::SIGXCPU) => {
            Err(Failure::Error(format!("the filter ran past its limit of {cpu_seconds} s of processor time")))
        }
        Err(_) => Err(Failure::Error(format!(
            "the filter ran past its limit of {} MiB of memory, or nested too deeply",
            memory_bytes >> 20
        ))),
    }
}

/// The entry point of the child process: receives one request, applies its limits, and sends back the outputs.
pub fn serve(socket: &UnixStream) -> std::io::Result<()> {
    nix::sys::prctl::set_dumpable(false)?;
    let FilterRequest { filter, inputs, cpu_seconds, memory_bytes } = wire::receive(socket)?;
    setrlimit(Resource::RLIMIT_CPU, cpu_seconds, cpu_seconds + 1)?;
    setrlimit(Resource::RLIMIT_DATA, memory_bytes, memory_bytes)?;
    setrlimit(Resource::RLIMIT_NOFILE, 0, 0)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    wire::send(socket, &evaluate(&filter, inputs).map_err(|error| text::clip(&error)))
}

fn evaluate(code: &str, inputs: Vec<Val>) -> Result<Vec<Value>, String> {
    let definitions = jaq_core::defs().chain(jaq_std::defs()).chain(jaq_json::defs());
    let natives = jaq_core::funs().chain(jaq_std::funs()).chain(jaq_json::funs());
    let arena = Arena::default();
    let modules = Loader::new(definitions.filter(|definition| !DISABLED_BUILTINS.contains(&definition.name)))
        .load(&arena, File { code, path: () })
        .map_err(|errors| errors.first().map(|(_, error)| syntax_error(error)).unwrap_or_default())?;
    let compiled =
        Compiler::default().with_funs(natives.filter(|(name, ..)| !DISABLED_BUILTINS.contains(name))).compile(modules);
    let filter = compiled.map_err(|errors| match errors.first().and_then(|(_, errors)| errors.first()) {
        Some((name, _)) if DISABLED_BUILTINS.contains(name) || *name == "$ENV" => {
            format!("`{name}` is not available in a pipeline")
        }
        Some((name, kind)) => format!("there is no {} `{name}` (with that many arguments)", kind.as_str()),
        None => String::new(),
    })?;

    let mut outputs = Vec::new();
    let mut bytes = 0;
    let mut values = 0;
    for input in inputs {
        for output in filter.id.run((Ctx::<JustLut<Val>>::new(&filter.lut, Vars::new([])), input)) {
            let json = output
                .map_err(|stop| stop.get_err().map_or_else(|_| "it stopped".into(), |error| error.to_string()))?
                .to_string();
            let too_large = || format!("the output is over the limit of {} MiB", MAX_STEP_OUTPUT_BYTES >> 20);
            if json.len() > MAX_STEP_OUTPUT_BYTES {
                return Err(too_large());
            }
            let output = serde_json::from_str(&json).map_err(|error| format!("the output is not JSON: {error}"))?;
            count(&output, 0, &mut values)?;
            bytes += json.len().max(cut::memory_size(&output));
            if bytes > MAX_STEP_OUTPUT_BYTES {
                return Err(too_large());
            }
            outputs.push(output);
        }
    }
    Ok(outputs)
}

/// Adds the number of values in `value` to `values`. Fails if the total or the depth is over its limit.
fn count(value: &Value, depth: usize, values: &mut usize) -> Result<(), String> {
    *values += 1;
    if *values > MAX_VALUES {
        return Err(format!("the output is over the limit of {MAX_VALUES} values"));
    }
    if depth > MAX_DEPTH {
        return Err(format!("the output is over the limit of {MAX_DEPTH} levels"));
    }
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| count(item, depth + 1, values)),
        Value::Object(fields) => fields.values().try_for_each(|field| count(field, depth + 1, values)),
        _ => Ok(()),
    }
}

fn syntax_error(error: &load::Error<&str>) -> String {
    const SHOWN_BYTES: usize = 30;
    let first = match error {
        load::Error::Io(_) => None,
        load::Error::Lex(errors) => errors.first().map(|(expected, found)| (expected.as_str(), *found)),
        load::Error::Parse(errors) => errors.first().map(|(expected, found)| (expected.as_str(), *found)),
    };
    match first {
        None => "a filter cannot load modules".into(),
        Some((expected, "")) => format!("expected {expected} at the end of the filter"),
        Some((expected, found)) => {
            format!("expected {expected} at `{}`", &found[..found.floor_char_boundary(SHOWN_BYTES)])
        }
    }
}
