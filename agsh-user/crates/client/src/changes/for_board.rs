//! `agsh internal changes`: answers one of the board's questions about a run's changes, with the rights of its user.
//! No service reads a user's files, and that includes the store.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use agsh_base::error::describe;
use agsh_base::home::Home;
use agsh_base::text;
use agsh_changes::settings::Settings;
use agsh_changes::store::Store;
use agsh_changes::{patch, report};
use agsh_ipc::changes::ChangesQuery;
use agsh_sys::wire;
use anyhow::{Context as _, ensure};
use serde_json::{Value, json};

use crate::changes::listing::Listing;
use crate::changes::log::GrpcLog;
use crate::changes::record::Record;

/// What a page can show. The command line has no such limits.
const MAX_FILES: usize = 2000;
const MAX_DIFF_LINES: usize = 5000;
const MAX_DIFFED_BYTES: u64 = 4 << 20;

/// The process must already have dropped root.
pub(crate) fn serve(socket: &UnixStream) -> anyhow::Result<()> {
    let home = wire::receive::<Option<PathBuf>>(socket)?.map_or_else(Home::from_env, |dir| Home::at(&dir));
    let answer = answer(&wire::receive(socket)?, home).map(|value| value.to_string());
    Ok(wire::send(socket, &answer.map_err(|error| describe(error.as_ref())))?)
}

fn answer(query: &ChangesQuery, home: Home) -> anyhow::Result<Value> {
    let root = home.changes(nix::unistd::geteuid().as_raw(), &query.user_home);
    ensure!(root.is_dir(), "no changes of run {} are on record", query.run);
    let store = Store::open(root, Settings::load(&query.user_home.join(agsh_base::home::USER_CONFIG))?)?;
    let record = Record::of(store, &query.run.to_string(), &GrpcLog { home, may_start_services: false }, false)?;
    let Some(path) = &query.path else {
        let mut listing = Listing::of(&record);
        let more = listing.files.split_off(listing.files.len().min(MAX_FILES)).len();
        let mut listing = json!(listing);
        listing["more"] = more.into();
        return Ok(listing);
    };
    let scope = &record.history.header.scope;
    let changes = report::listed_changes(&record.history, &record.run);
    // The page has the path as it is escaped for display.
    let is_meant = |net: &&report::NetChange<'_>| {
        let listed = text::from_path(scope.relative(net.path));
        listed == *path || text::printable(&listed) == *path
    };
    let mut meant = changes.iter().filter(is_meant);
    let net = meant.next().context("the run has not changed that file")?;
    ensure!(meant.next().is_none(), "two files' names look like this; `agsh changes --patch` has both");
    let is_small =
        [net.before, net.after].iter().filter_map(|state| state.content()).all(|it| it.size <= MAX_DIFFED_BYTES);
    ensure!(is_small, "the file is over {} MiB; `agsh changes --patch` has its diff", MAX_DIFFED_BYTES >> 20);
    let mut lines =
        patch::displayed(&patch::file_patch(&record.store, scope.relative(net.path), net.before, net.after)?);
    let more = lines.split_off(lines.len().min(MAX_DIFF_LINES)).len();
    Ok(json!({ "lines": lines.iter().map(|line| text::clip(line)).collect::<Vec<_>>(), "more": more }))
}
