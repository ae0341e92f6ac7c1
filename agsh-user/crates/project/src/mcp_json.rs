//! Turns the servers of a project's `.mcp.json` into tables of `[servers]`. No credential is copied.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Read as _;
use std::path::Path;

use agsh_base::text;
use agsh_credentials::find::{Source, redact, redact_command};
use agsh_credentials::names::is_credential_name;
use agsh_policy::Target;
use anyhow::{Context as _, ensure};
use serde::Deserialize;

pub const FILE_NAME: &str = ".mcp.json";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct File {
    #[serde(rename = "mcpServers", alias = "servers")]
    servers: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    #[serde(rename = "type")]
    transport: String,
    command: String,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    url: String,
    headers: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct Import {
    /// One line for each server that is imported, with its command or its URL.
    pub servers: Vec<String>,
    pub tables: String,
    /// What the user has left to do, and why a server is left out.
    pub notes: Vec<String>,
}

pub fn read(path: &Path) -> anyhow::Result<Import> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than the limit of {} MiB", MAX_BYTES >> 20);
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "it is not UTF-8; save it as UTF-8");
    let file: File = serde_json::from_str(&text)?;

    let mut import = Import::default();
    for (written, entry) in file.servers.iter().filter(|(_, entry)| program(entry) != "agsh") {
        let words = written.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').filter(|word| !word.is_empty());
        let name = words.collect::<Vec<_>>().join("_");
        let mut notes = Vec::new();
        let keys =
            if entry.url.is_empty() { local(&name, entry, &mut notes) } else { remote(&name, entry, &mut notes) };
        let checked = keys.and_then(|(source, keys)| {
            let table = format!("\n[servers.{name}]\n{keys}");
            let manifest = agsh_policy::Source::new("it".into(), &format!("version = 1\n{}{table}", import.tables));
            ensure!(
                manifest.manifest().is_ok(),
                "its name, its variables or its address cannot be used; add it by hand"
            );
            Ok((source, table))
        });
        match checked {
            Ok((source, table)) => {
                import.servers.push(text::printable(&format!("{name}: {source}")));
                import.tables += &table;
                import.notes.extend(notes.iter().map(|note| text::printable(note)));
            }
            Err(error) => import.notes.push(text::printable(&format!("{written} is left out: {error}"))),
        }
    }
    Ok(import)
}

fn program(entry: &Entry) -> &str {
    entry.command.rsplit('/').next().unwrap_or_default()
}

fn quoted(value: impl Into<toml::Value>) -> String {
    value.into().to_string()
}

/// Returns the server's command and the keys of its table.
fn local(name: &str, entry: &Entry, notes: &mut Vec<String>) -> anyhow::Result<(String, String)> {
    ensure!(!entry.command.is_empty(), "it has no command and no url");
    let expand = |word: &String| {
        let word = word.replace("${workspaceFolder}", "${workspace}").replace("${CLAUDE_PROJECT_DIR}", "${workspace}");
        word.strip_prefix("${HOME}/").map_or(word.clone(), |rest| format!("~/{rest}"))
    };
    let words: Vec<_> = [&entry.command].into_iter().chain(&entry.args).map(expand).collect();
    ensure!(redact_command(&words, |_| Vec::new()) == words, "its command holds a credential");
    ensure!(words.iter().all(|word| !word.replace("${workspace}", "").contains("${")), "its command takes a variable");
    ensure!(!["docker", "podman"].contains(&program(entry)), "a container would run outside its sandbox");
    let language = match program(entry) {
        "npx" | "node" | "npm" | "pnpm" | "bun" | "bunx" => Some("node"),
        program if program.starts_with("python") || ["uv", "uvx", "pipx"].contains(&program) => Some("python"),
        _ => None,
    };
    let roles: Vec<_> = language.into_iter().chain(["git", "server"]).collect();
    let mut keys =
        format!("command = {}\nextends = {}\nfs.read = [\"${{workspace}}\"]\n", quoted(words.clone()), quoted(roles));
    let mut passed = Vec::new();
    for (variable, value) in &entry.env {
        if is_credential_name(variable) || redact(value, Source::Typed) != *value {
            notes.push(format!(
                "{name} does not get {variable}. Store it with `agsh secret set`, and name it in the server's net.http"
            ));
        } else if value.contains("${") {
            passed.push(variable.clone());
        } else {
            let _ = writeln!(keys, "env.set.{} = {}", toml_edit::Key::new(variable), quoted(value.clone()));
        }
    }
    if !passed.is_empty() {
        let _ = writeln!(keys, "env.pass = {}", quoted(passed));
    }
    keys += "# net.http = [{ url = \"https://api.example.com/**\", secret = \"NAME\" }]\n";
    Ok((text::command_line(&words), keys))
}

/// Returns the server's URL and the keys of its table.
fn remote(name: &str, entry: &Entry, notes: &mut Vec<String>) -> anyhow::Result<(String, String)> {
    ensure!(entry.transport != "sse", "agsh speaks Streamable HTTP, and not the older transport with SSE");
    ensure!(redact(&entry.url, Source::Name) == entry.url, "its URL holds a credential");
    let target = Target::parse(&entry.url).ok().context("its URL is not a fixed http or https URL")?;
    let mut keys = format!("url = {}\n", quoted(entry.url.clone()));
    if let Some(header) =
        entry.headers.keys().find(|header| is_credential_name(header) || header.eq_ignore_ascii_case("authorization"))
    {
        let _ = writeln!(keys, "secret = {}", quoted(name));
        let option =
            if header.eq_ignore_ascii_case("authorization") { String::new() } else { format!(" --header {header}") };
        notes.push(format!("{name} needs its token: agsh secret set {name} --origin {}{option}", target.origin));
    }
    Ok((entry.url.clone(), keys))
}
