//! An MCP client that does as little as it can.

use std::io::{BufRead as _, BufReader, Write as _};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

/// Times the calls after as many others, which node needs in order to compile its hot code.
pub fn read(times: u32, tool: &str, file: &Path, mut server: Command) -> Result<Duration> {
    let mut server = server.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (mut input, output) = server.stdin.take().zip(server.stdout.take()).context("the server has no pipes")?;
    let (mut output, mut reply) = (BufReader::with_capacity(1 << 16, output), Vec::new());
    let mut ask = |request: &str, reply: &mut Vec<u8>| {
        reply.clear();
        input.write_all(request.as_bytes())?;
        output.read_until(b'\n', reply)
    };
    let request = |method, params| json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
    let client = json!({ "name": "meter", "version": "1" });
    let greeting = json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client });
    ask(&(request("initialize", greeting) + "\n"), &mut reply)?;

    let call = request("tools/call", json!({ "name": tool, "arguments": { "path": file } })) + "\n";
    let initialized = json!({ "jsonrpc": "2.0", "method": "notifications/initialized" });
    let len = ask(&format!("{initialized}\n{call}"), &mut reply)?;
    let first: Value = serde_json::from_slice(&reply)?;
    ensure!(first["result"]["structuredContent"]["content"] == std::fs::read_to_string(file)?, "wrong reply: {first}");

    let mut once = || {
        ensure!(ask(&call, &mut reply)? == len, "a reply differs from the first");
        Ok(())
    };
    crate::mean(times, &mut once)?;
    let time = crate::mean(times, once)?;
    drop(input);
    server.wait()?;
    Ok(time)
}
