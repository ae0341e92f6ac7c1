//! Holds the order of imports that `docs/architecture.md` gives.

use std::path::Path;

/// From the top down. A part may import only those of later rows.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["doors"],
    &["agent"],
    &["broker"],
    &["verbs"],
    &["egress", "audit"],
    &["enforcer::deputy", "enforcer::listeners"],
    &["enforcer"],
    &["worker"],
    &["enforcer::messages"],
    &["worker::messages"],
    &["settings"],
    &["policy"],
    &["git"],
    &["budget", "formats", "home", "os", "proto", "store", "wire"],
    &["fuzz"],
    &["credentials", "error", "hash", "layers", "sys", "text"],
];

/// The enforcer and the worker are processes of their own. Other parts know only their messages.
const ONLY_FOR: &[(&str, &[&str])] = &[("enforcer", &["cli"]), ("worker", &["cli", "enforcer"])];

/// The row and the name of the part that `path` is in.
fn part_of(path: &str) -> (usize, &'static str) {
    let parts = LAYERS.iter().enumerate().flat_map(|(row, parts)| parts.iter().map(move |part| (row, *part)));
    let around = parts.filter(|(_, part)| format!("{path}::").starts_with(&format!("{part}::")));
    around.max_by_key(|(_, part)| part.len()).unwrap_or_else(|| panic!("give {path} a place in LAYERS"))
}

fn may_import(from: &str, to: &str) -> bool {
    let ((from_row, from), (to_row, to)) = (part_of(from), part_of(to));
    let is_open = ONLY_FOR.iter().all(|(part, users)| *part != to || users.contains(&from));
    from == to || (from_row < to_row && is_open)
}

/// Each path in `code` that starts at the crate's root, with one level of braces spelled out.
fn imports(code: &str) -> Vec<String> {
    let paths = |rest: &str| {
        let (stem, rest) = rest.split_at(rest.find(|c: char| !c.is_alphanumeric() && !"_:".contains(c)).unwrap());
        let group = rest.strip_prefix('{').map_or("", |group| &group[..group.find('}').unwrap()]);
        group
            .trim_end()
            .trim_end_matches(',')
            .split(',')
            .map(|item| format!("{stem}{}", item.trim()))
            .collect::<Vec<_>>()
    };
    let code: Vec<_> = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    code.join("\n").split(concat!("crate", "::")).skip(1).flat_map(paths).collect()
}

#[test]
fn imports_point_one_way() {
    let (top, mut wrong) = (Path::new("src"), Vec::new());
    for file in ignore::Walk::new(top).map(|entry| entry.unwrap().into_path()) {
        let Some(module) = file.strip_prefix(top).unwrap().to_str().unwrap().strip_suffix(".rs") else { continue };
        let (module, imports) = (module.replace('/', "::"), imports(&std::fs::read_to_string(&file).unwrap()));
        wrong.extend(imports.iter().filter(|to| !may_import(&module, to)).map(|to| format!("{module} imports {to}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn an_import_that_points_up_or_into_another_process_is_seen() {
    let code = "use ROOT::{policy, cli::run};\nROOT::worker::serve(); use ROOT::worker::{\n messages,\n};";
    let found = imports(&code.replace("ROOT", "crate"));
    let verdicts: Vec<_> = found.iter().map(|to| (to.as_str(), may_import("broker::call", to))).collect();
    assert_eq!(verdicts, [("policy", true), ("cli::run", false), ("worker::serve", false), ("worker::messages", true)]);
}
