//! Compares the kernel's tables, the evaluator and the ceiling with a slow model that shares no code with them. The
//! model matches with the `globset` crate, and resolves mounts one component at a time as the kernel does.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use agsh_base::text;
use agsh_common::rights::Rights;
use agsh_common::table::{Device, NAME_DECIDED, Table};
use agsh_policy::compile::compile;
use agsh_policy::error::Error;
use agsh_policy::evaluator::hits;
use agsh_policy::{Access, Author, Ceiling, Evaluator, Kind, Mounts, SealedManifest, Subject};
use globset::{GlobBuilder, GlobMatcher};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;

use crate::tests::fixtures::{bare, seeded};

const NAMES: &[&str] = &["a", "b", "ab", "tmp"];
const PARTS: &[&str] =
    &["a", "a", "b", "b", "ab", "tmp", "*", "**", "**", "a*", "*b", "?", "?b", "[a-b]", "[!a]*", "{a,tmp}"];
const KEYS: &[(&str, u8)] = &[
    ("fs.read", 0b0000_0001),
    ("fs.write", 0b0000_1111),
    ("exec.allow", 0b0011_0001),
    ("exec.libraries", 0b0010_0001),
    ("net.unix", 0b0100_0000),
    ("fs.deny", 0b1111_1111),
    ("fs.deny_write", 0b1000_1110),
    ("exec.deny", 0b0011_0000),
    ("fs.vetted", 0),
];
const GRANTS: usize = 5;
const KEPT: &[&[&str]] = &[&[], &["/tmp/a"], &["/tmp/a/b", "/tmp/b"]];

/// A generated manifest. It maps an index into `KEYS` to that key's rules and exceptions.
type File = BTreeMap<usize, (Vec<String>, Vec<String>)>;

fn joined(parts: &'static [&'static str], depth: std::ops::Range<usize>) -> impl Strategy<Value = String> {
    vec(select(parts), depth).prop_map(|parts| parts.iter().flat_map(|part| ["/", part]).collect())
}

fn file(keys: usize) -> impl Strategy<Value = File> {
    let list = (vec(joined(PARTS, 1..4), 1..3), vec(joined(PARTS, 2..4), 0..2));
    btree_map(0..keys, list, 1..5)
}

fn toml(file: &File) -> String {
    file.iter().fold(String::new(), |mut text, (&key, (rules, carved))| {
        let entries: Vec<String> = rules.iter().cloned().chain(carved.iter().map(|rule| format!("!{rule}"))).collect();
        writeln!(text, "{} = {entries:?}", KEYS[key].0).unwrap();
        text
    })
}

/// Returns every path of up to `depth` components from `NAMES`. The root is `""`.
fn all_paths(depth: usize) -> Vec<String> {
    let deeper = |level: &Vec<String>| {
        Some(level.iter().flat_map(|dir| NAMES.iter().map(move |n| format!("{dir}/{n}"))).collect())
    };
    std::iter::successors(Some(vec![String::new()]), deeper).take(depth + 1).flatten().collect()
}

fn is_within(path: &str, dir: &str) -> bool {
    format!("{path}/").starts_with(&format!("{dir}/"))
}

#[derive(Default)]
struct Model {
    files: Vec<File>,
    /// If set, the last file is the floor, and /tmp is private with these paths mounted back in.
    kept: Option<Vec<String>>,
    matchers: HashMap<String, GlobMatcher>,
}

impl Model {
    fn sealed(&self) -> SealedManifest {
        let mut texts: Vec<String> = self.files.iter().map(toml).collect();
        let Some(kept) = &self.kept else { return bare(&texts) };
        let floor = bare(&[texts.pop().unwrap()]).lists.to_vec().into_iter().map(|mut list| {
            list.author = Author::Host;
            list
        });
        texts.push("fs.private = ['/tmp']".into());
        let mut sealed = SealedManifest {
            private: vec!["/tmp".into()],
            kept: kept.iter().map(Into::into).collect(),
            ..bare(&texts)
        };
        sealed.lists.extend(floor);
        sealed
    }

    fn matches(&mut self, glob: &str, path: &str) -> bool {
        // globset's final `**` does not match the directory itself.
        if glob.strip_suffix("/**").is_some_and(|dir| self.matches(dir, path)) {
            return true;
        }
        // globset's negated classes can also match a slash.
        let build = || GlobBuilder::new(&glob.replace("[!a]", "[!a/]")).literal_separator(true).build().unwrap();
        self.matchers.entry(glob.into()).or_insert_with(|| build().compile_matcher()).is_match(path)
    }

    fn covers(&mut self, glob: &str, path: &str) -> bool {
        path.match_indices('/').map(|(end, _)| &path[..end]).chain([path]).any(|above| self.matches(glob, above))
    }

    fn rights(&mut self, aliases: &[String]) -> Rights {
        let mut granted = 0;
        let mut denied = 0;
        let mut vetted = false;
        let mut directory_only = false;
        let files = self.files.clone();
        for path in aliases {
            let in_private = self
                .kept
                .as_ref()
                .is_some_and(|kept| is_within(path, "/tmp") && !kept.iter().any(|k| is_within(path, k)));
            granted |= if in_private { KEYS[1].1 } else { 0 };
            for (number, (&key, (rules, carved))) in
                files.iter().enumerate().flat_map(|(n, file)| file.iter().map(move |list| (n, list)))
            {
                let (name, bits) = KEYS[key];
                if carved.iter().any(|glob| self.covers(glob, path)) {
                    continue;
                }
                let choices = rules.iter().flat_map(|rule| choices(rule));
                for rule in choices {
                    let rule = if name == "fs.vetted" { &rule } else { rule.trim_end_matches("/**") };
                    let floor = self.kept.is_some() && number + 1 == files.len();
                    if (key < GRANTS && rule == "/tmp" && self.kept.is_some() && !in_private)
                        || (floor && name == "fs.deny_write" && rule.starts_with("/**") && in_private)
                    {
                        continue;
                    }
                    if name == "fs.vetted" {
                        vetted |= self.matches(rule, path);
                    } else if self.covers(rule, path) {
                        *(if key < GRANTS { &mut granted } else { &mut denied }) |= bits;
                    }
                    let prefixes = rule.match_indices('/').map(|(end, _)| &rule[..end]);
                    let mut literal = prefixes.filter(|prefix| NAMES.contains(&prefix.rsplit('/').next().unwrap()));
                    directory_only |=
                        key >= GRANTS && name != "exec.deny" && literal.any(|glob| self.matches(glob, path));
                }
            }
        }
        let mut rights = Rights(granted & !denied);
        if vetted && rights.contains(Rights::WRITE) {
            rights |= Rights::VETTED;
        }
        if vetted || directory_only { rights.without(Rights::WRITE) } else { rights }
    }
}

fn choices(rule: &str) -> Vec<String> {
    if !rule.contains('{') {
        return vec![rule.into()];
    }
    ["a", "tmp"].iter().flat_map(|choice| choices(&rule.replacen("{a,tmp}", choice, 1))).collect()
}

/// A mount table, built as mount(2) would.
struct Namespace {
    /// For each mount: its parent, its path in the parent's file system, its device, its root and its mount point.
    mounts: Vec<(usize, String, u32, String, String)>,
}

impl Namespace {
    fn new(steps: &[(u32, String, String)]) -> Self {
        let mut namespace = Self { mounts: vec![(usize::MAX, String::new(), 1, String::new(), String::new())] };
        for (device, root, point) in steps {
            let (parent, place) = namespace.resolve(point);
            namespace.mounts.push((parent, place, *device, root.clone(), point.clone()));
        }
        namespace
    }

    fn resolve(&self, path: &str) -> (usize, String) {
        let mut mount = 0;
        let mut place = String::new();
        for name in path.split('/').skip(1) {
            place = format!("{place}/{name}");
            while let Some(over) = self.mounts.iter().position(|m| m.0 == mount && m.1 == place) {
                mount = over;
                place.clone_from(&self.mounts[over].3);
            }
        }
        (mount, place)
    }

    fn aliases(&self, device: u32, path: &str) -> Vec<String> {
        let showing = self.mounts.iter().enumerate().filter(|(_, m)| m.2 == device && is_within(path, &m.3));
        let candidates = showing.map(|(index, m)| (index, format!("{}{}", m.4, &path[m.3.len()..])));
        candidates.filter(|(index, alias)| self.resolve(alias).0 == *index).map(|(_, alias)| alias).collect()
    }

    fn mountinfo(&self) -> String {
        self.mounts.iter().enumerate().fold(String::new(), |mut text, (id, (parent, _, device, root, point))| {
            writeln!(text, "{id} {parent} 0:{device} {} {} rw - ext4 x rw", absolute(root), absolute(point)).unwrap();
            text
        })
    }
}

fn absolute(path: &str) -> &str {
    if path.is_empty() { "/" } else { path }
}

fn walk(table: &Table, state: u16, path: &str) -> u16 {
    path.bytes().fold(state, |state, byte| table.step(state, byte)) & !NAME_DECIDED
}

/// Returns `starts` and all the states that are reachable from them over `bytes`.
fn reachable(table: &Table, starts: Vec<u16>, bytes: &[u8]) -> BTreeSet<u16> {
    let mut seen = BTreeSet::new();
    let mut pending = starts;
    while let Some(state) = pending.pop() {
        if seen.insert(state & !NAME_DECIDED) {
            pending.extend(bytes.iter().map(|&byte| table.step(state, byte)));
        }
    }
    seen
}

/// Checks the properties besides rights that the BPF programs rely on: the `NAME_DECIDED` flag, each state's `usual`
/// transition, `least_beneath`, and that the automaton is minimal.
fn check_structure(table: &Table) {
    let bytes: Vec<u8> = (0..=u8::MAX)
        .map(|byte| (table.classes[usize::from(byte)], byte))
        .collect::<BTreeMap<_, _>>()
        .into_values()
        .collect();
    let starts = table.devices.iter().filter(|device| device.id != 0).map(|device| device.start).collect();
    let states = reachable(table, starts, &bytes);
    for &state in &states {
        for next in bytes.iter().map(|&byte| table.step(state, byte)) {
            let stays = bytes.iter().all(|&byte| byte == b'/' || (table.step(next, byte) ^ next) & !NAME_DECIDED == 0);
            assert_eq!(next & NAME_DECIDED != 0, stays);
        }
        let known = table.state(state);
        for byte in (0..=u8::MAX).filter(|&byte| known.is_usual(byte)) {
            assert_eq!(table.step(table.step(state, b'/'), byte), known.usual | NAME_DECIDED);
        }
        // Collect every state that is reached in the middle or at the end of a name beneath this state's path.
        let mut named = BTreeSet::new();
        let mut pending = vec![(walk(table, state, "/"), false)];
        while let Some((at, in_name)) = pending.pop() {
            if named.insert((at & !NAME_DECIDED, in_name)) {
                pending
                    .extend(bytes.iter().filter(|&&b| in_name || b != b'/').map(|&b| (table.step(at, b), b != b'/')));
            }
        }
        let least = named
            .iter()
            .filter(|(_, in_name)| *in_name)
            .fold(Rights::ALL, |all, (at, _)| all & table.state(*at).rights);
        assert_eq!(table.state(state).least_beneath, least);
    }
    let mut groups: BTreeMap<u16, usize> =
        states.iter().map(|&state| (state, table.state(state).rights.0.into())).collect();
    let mut count = 0;
    loop {
        let mut numbers = HashMap::new();
        let number = |&state: &u16| {
            let row: Vec<usize> =
                bytes.iter().map(|&byte| groups[&(table.step(state, byte) & !NAME_DECIDED)]).collect();
            let fresh = numbers.len();
            (state, *numbers.entry((groups[&state], row)).or_insert(fresh))
        };
        groups = states.iter().map(number).collect();
        if std::mem::replace(&mut count, numbers.len()) == numbers.len() {
            return assert_eq!(count, states.len(), "two states are equivalent");
        }
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn tables_and_the_evaluator_agree_with_an_independent_matcher(
        files in vec(file(KEYS.len()), 1..4),
        broad in select(&["/**", "/a", "/tmp"][..]),
        kept in proptest::option::of(select(KEPT)),
        steps in vec((1..3_u32, joined(NAMES, 0..3), joined(NAMES, 1..3)), 0..5),
    ) {
        // Without a broad grant, most denies would have nothing to take away.
        let files = std::iter::once(File::from([(1, (vec![broad.into()], Vec::new()))])).chain(files).collect();
        let kept = kept.map(|paths| paths.iter().map(ToString::to_string).collect());
        let mut model = Model { files, kept, ..Model::default() };
        let namespace = Namespace::new(&steps);
        let mounts = Mounts::parse(namespace.mountinfo().as_bytes()).unwrap();
        let sealed = model.sealed();
        let table = compile(&sealed, &mounts).unwrap();
        check_structure(&table);
        for (device, path) in all_paths(4).iter().flat_map(|path| [(1, path), (2, path)]) {
            let aliases = namespace.aliases(device, path);
            let expected = model.rights(&aliases);
            prop_assert_eq!(table.rights(device, path.as_bytes()), expected, "{} on {}", path, device);

            let mut paths: Vec<PathBuf> = aliases.iter().map(|alias| absolute(alias).into()).collect();
            paths.sort();
            prop_assert_eq!(&mounts.aliases(device, path.as_bytes()), &paths);
            let effects = paths.iter().flat_map(|path| hits(&sealed, &Subject::path(path))).map(|hit| hit.effect);
            prop_assert_eq!(effects.reduce(|a, b| a | b).unwrap_or_default().rights(), expected, "judging {}", path);
            for alias in &paths {
                prop_assert_eq!(mounts.locate(alias), Some((device, path.clone().into_bytes())));
            }
        }
    }

    #[test]
    fn the_layers_that_hold_take_what_their_denies_would_and_nothing_else(
        base in file(KEYS.len() - 1),
        layers in vec((btree_map(GRANTS..KEYS.len() - 1, (vec(joined(PARTS, 1..4), 1..3), vec(joined(PARTS, 2..4), 0..2)), 1..3), proptest::option::of(joined(PARTS, 1..3))), 1..4),
        holding in 0..8_u8,
        steps in vec((1..3_u32, joined(NAMES, 0..3), joined(NAMES, 1..3)), 0..3),
    ) {
        let broad = File::from([1, 2, 4].map(|key| (key, (vec!["/**".to_owned()], Vec::new()))));
        let mut texts = vec![toml(&broad), toml(&base)];
        let mut model = Model { files: vec![broad, base], ..Model::default() };
        let mut triggers = Vec::new();
        let mut counts = [0, 0];
        let mut active = [0_u8, 0];
        for (number, (denies, trigger)) in layers.into_iter().enumerate() {
            let heading = trigger.as_ref().map_or("[[programs]]\nmatch = ['x']".into(), |path| format!("[[after]]\nread = ['{path}']"));
            texts.push(format!("{heading}\n{}", toml(&denies)));
            let kind = usize::from(trigger.is_some());
            if holding >> number & 1 != 0 {
                active[kind] |= 1 << counts[kind];
                model.files.push(denies);
            }
            counts[kind] += 1;
            triggers.extend(trigger);
        }
        let namespace = Namespace::new(&steps);
        let sealed = bare(&texts);
        let table = compile(&sealed, &Mounts::parse(namespace.mountinfo().as_bytes()).unwrap()).unwrap();
        let narrowed = crate::query::narrowed(&Evaluator::new(sealed).unwrap(), active[0], active[1]).unwrap();

        for (device, path) in all_paths(3).iter().flat_map(|path| [(1, path), (2, path)]) {
            let aliases = namespace.aliases(device, path);
            let label = table.label_of(device, path.as_bytes());
            let expected = model.rights(&aliases);
            let in_kernel = table.rights(device, path.as_bytes()).without(label.lost(u16::from_le_bytes(active)));
            prop_assert_eq!(in_kernel, expected, "{} on {}", path, device);
            let effects = aliases.iter().flat_map(|path| hits(narrowed.sealed(), &Subject::path(absolute(path).as_ref()))).map(|hit| hit.effect);
            prop_assert_eq!(effects.reduce(|a, b| a | b).unwrap_or_default().rights(), expected, "judging {}", path);

            let mut throws = |trigger: &String| aliases.iter().any(|alias| choices(trigger).iter().any(|rule| model.covers(rule.trim_end_matches("/**"), alias)));
            let expected_throws = triggers.iter().rev().fold(0, |bits, trigger| bits << 1 | u16::from(throws(trigger)));
            prop_assert_eq!(label.throws, expected_throws, "reading {} on {}", path, device);
            // The hooks let such a read through without a look at the layers.
            if table.rights(device ^ Device::DECLARED, path.as_bytes()).contains(Rights::READ) {
                prop_assert!(expected.contains(Rights::READ) && label.throws == 0, "{} on {}", path, device);
            }
        }
    }

    #[test]
    fn the_ceiling_accepts_nothing_above_it_and_refuses_with_a_true_example(
        mut manifest in file(KEYS.len() - 1),
        mut bound in file(GRANTS),
        share in any::<bool>(),
    ) {
        manifest.retain(|key, _| !(3..GRANTS).contains(key));
        if share {
            bound.extend(manifest.clone().into_iter().filter(|(key, _)| *key < GRANTS).map(|(key, (rules, carved))| {
                (key, (rules, carved.into_iter().filter(|_| key == 0).map(|glob| format!("{glob}/a")).collect()))
            }));
        }
        let mut asked = Model { files: vec![manifest], ..Model::default() };
        let mut most = Model { files: vec![bound], ..Model::default() };
        let ceiling = Ceiling::new("host.toml".into(), vec![Kind::Read, Kind::Write, Kind::Exec], most.sealed().lists.to_vec(), None);
        let sealed = asked.sealed();
        let mut excess = |path: &str| {
            let path = [path.trim_end_matches('/').to_owned()];
            asked.rights(&path).without(most.rights(&path)) & (Rights::READ | Rights::WRITE_DIR | Rights::EXEC)
        };
        match ceiling.check(&sealed) {
            Ok(()) => prop_assert!(all_paths(4).iter().all(|path| excess(path) == Rights::NONE)),
            Err(Error::AboveCeiling { example, .. }) => {
                prop_assert_ne!(excess(example.split_once(" of ").unwrap().1), Rights::NONE, "{}", example);
            }
            Err(other) => prop_assert!(false, "{}", other),
        }
    }

    #[test]
    fn a_suggestion_grants_its_target_and_no_neighbour(name in vec(select(&["a", "é", " ", "*", "?", "[", "]", "{", "}", ",", "\\", "\"", "$", "~", "!", "\n", "\u{202e}"][..]), 1..5)) {
        let path = Path::new("/ws").join(name.concat());
        let read = |path: PathBuf| Access::Path { path, need: Rights::READ };
        let suggestion = Evaluator::new(bare(&[""])).unwrap().decide(&read(path.clone())).suggestion.unwrap();
        prop_assert_eq!(&text::printable(&suggestion), &suggestion);
        let evaluator = Evaluator::new(bare(&[&suggestion])).unwrap();
        prop_assert!(evaluator.decide(&read(path)).allowed, "{}", suggestion);
        prop_assert!(!evaluator.decide(&read("/ws/x".into())).allowed, "{}", suggestion);
        let copy: SealedManifest = serde_json::from_str(&serde_json::to_string(evaluator.sealed()).unwrap()).unwrap();
        prop_assert_eq!(&copy, evaluator.sealed());
    }
}
