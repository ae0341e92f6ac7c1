//! Reads a repository's objects through `git cat-file`. Neither that process nor its files are trusted, so each object
//! is checked against its hash.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::{BufRead as _, BufReader, Read as _, Write as _};
use std::os::unix::ffi::OsStrExt as _;
use std::os::unix::net::UnixStream;
use std::path::Path;

use agsh_base::error::{Context as _, Result};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::command::{Git, Process};

/// The size limit for an object. It holds a tree of 400,000 entries.
const MAX_OBJECT_BYTES: u64 = 16 << 20;
/// The most commits that one search visits, breadth first from the tips. That takes a few seconds.
const MAX_COMMITS: usize = 20_000;
const MAX_HEADER_BYTES: u64 = 8 << 10;
const SHA1_DIGITS: usize = 40;

/// An entry of a git tree.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub mode: u32,
    pub id: String,
}

impl Entry {
    pub const FILE: u32 = 0o100_644;
    pub const PROGRAM: u32 = 0o100_755;
    pub const LINK: u32 = 0o120_000;
}

/// Whether `content` hashes to the blob `id`, either as it is or with CRLF turned into LF. git can convert line endings
/// on checkout.
pub fn is_blob(id: &str, content: &[u8]) -> bool {
    hashes_to(id, "blob", content) || hashes_to(id, "blob", &crlf_to_lf(content))
}

fn crlf_to_lf(content: &[u8]) -> Vec<u8> {
    let bytes = content.iter().enumerate();
    bytes.filter(|&(at, _)| !content[at..].starts_with(b"\r\n")).map(|(_, &byte)| byte).collect()
}

fn hashes_to(id: &str, kind: &str, content: &[u8]) -> bool {
    let mut hash = Context::new(if id.len() == SHA1_DIGITS { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
    hash.update(format!("{kind} {}\0", content.len()).as_bytes());
    hash.update(content);
    hex::encode(hash.finish()) == id
}

pub struct Object {
    pub id: String,
    kind: String,
    pub content: Vec<u8>,
}

pub struct Objects {
    process: Process,
    output: BufReader<UnixStream>,
}

impl Objects {
    pub fn open(git: &Git) -> Result<Self> {
        let process = git.start(&["cat-file", "--batch"])?;
        Ok(Self { output: BufReader::new(process.socket.try_clone().context("cannot read from git")?), process })
    }

    /// Returns the blob that the index has at `path`, which is relative to the work tree.
    pub fn staged(&mut self, path: &Path) -> Option<Object> {
        let path = path.as_os_str().as_bytes();
        self.fetch(&[b":0:", path].concat()).filter(|object| object.kind == "blob")
    }

    /// Fetches the object that git resolves `name` to. Returns `None` if it is missing, is too large, or does not match
    /// its id.
    fn fetch(&mut self, name: &[u8]) -> Option<Object> {
        if name.contains(&b'\n') {
            return None;
        }
        self.process.socket.write_all(&[name, b"\n"].concat()).ok()?;
        let mut header = Vec::new();
        (&mut self.output).take(MAX_HEADER_BYTES).read_until(b'\n', &mut header).ok()?;
        let words: Vec<&str> = str::from_utf8(&header).ok()?.split_ascii_whitespace().collect();
        let [id, kind, size] = words[..] else { return None };
        let mut body = (&mut self.output).take(size.parse::<u64>().ok()?.checked_add(1)?);
        let mut content = Vec::new();
        (&mut body).take(MAX_OBJECT_BYTES).read_to_end(&mut content).ok()?;
        std::io::copy(&mut body, &mut std::io::sink()).ok()?;
        content.pop();
        hashes_to(id, kind, &content).then(|| Object { id: id.into(), kind: kind.into(), content })
    }

    fn get(&mut self, id: &str) -> Option<Object> {
        self.fetch(id.as_bytes()).filter(|object| object.id == id)
    }

    /// Whether `wanted` accepts the entry at `path` in some commit that is reachable from `tips` and is not in
    /// `distrusted`.
    pub fn history_has_version(
        &mut self,
        (tips, distrusted): (&[String], &HashSet<String>),
        path: &Path,
        wanted: impl Fn(&Entry) -> bool,
    ) -> bool {
        let mut pending: VecDeque<String> = tips.iter().cloned().collect();
        let mut seen = HashSet::new();
        let mut lookups = HashMap::new();
        while seen.len() < MAX_COMMITS
            && let Some(id) = pending.pop_front()
        {
            if !seen.insert(id.clone()) {
                continue;
            }
            let Some(object) = self.get(&id).filter(|object| ["commit", "tag"].contains(&&*object.kind)) else {
                continue;
            };
            let text = String::from_utf8_lossy(&object.content);
            let headers = text.lines().take_while(|line| !line.is_empty());
            for (key, value) in headers.filter_map(|line| line.split_once(' ')) {
                if ["parent", "object"].contains(&key) {
                    pending.push_back(value.into());
                } else if key == "tree"
                    && !distrusted.contains(&id)
                    && self.find(value, path, &mut lookups).is_some_and(|it| wanted(&it))
                {
                    return true;
                }
            }
        }
        false
    }

    /// Looks `path` up in `tree`. Most commits share most of their trees, so `lookups` caches the result for each tree
    /// id and path component.
    fn find(
        &mut self,
        tree: &str,
        path: &Path,
        lookups: &mut HashMap<(String, usize), Option<Entry>>,
    ) -> Option<Entry> {
        let mut entry = Entry { mode: 0, id: tree.into() };
        for (step, name) in path.iter().enumerate() {
            let look_up = || entry_of(&self.get(&entry.id).filter(|object| object.kind == "tree")?, name.as_bytes());
            entry = lookups.entry((entry.id.clone(), step)).or_insert_with(look_up).clone()?;
        }
        Some(entry)
    }
}

/// Finds `name` in a tree object. Each entry is a mode in octal, a space, a name, a NUL, and a binary object id.
fn entry_of(tree: &Object, name: &[u8]) -> Option<Entry> {
    let mut rest = tree.content.as_slice();
    loop {
        let (head, after) = rest.split_at(memchr::memchr(0, rest)?);
        let (mode, own_name) = head.split_at(memchr::memchr(b' ', head)?);
        let (id, next) = after[1..].split_at_checked(tree.id.len() / 2)?;
        rest = next;
        if &own_name[1..] == name {
            return Some(Entry { mode: u32::from_str_radix(str::from_utf8(mode).ok()?, 8).ok()?, id: hex::encode(id) });
        }
    }
}
