//! Finds files of one crate that import each other in a cycle.
//!
//! A file imports another if it declares it with `mod`, or has a path into it that starts with `crate` or `super`. So a
//! file may not use an item of a `mod.rs` or `lib.rs` above it. Code under `#[cfg(test)]` is left out.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The names on the way from the crate's root to a module or an item.
type RustPath = Vec<String>;
type Imports<'a> = BTreeMap<&'a str, BTreeSet<&'a str>>;

/// `files` has the text of each file by its path under `src`. The cycle starts and ends with the same file.
pub fn find_cycle(files: &BTreeMap<String, String>) -> Result<Option<Vec<&str>>> {
    let modules: BTreeMap<RustPath, &str> = files.keys().map(|file| (module_of(file), file.as_str())).collect();
    let mut imports = Imports::new();
    for (file, text) in files {
        let tokens = text.parse().map_err(|error| anyhow!("cannot read the tokens of {file}: {error}"))?;
        let mut paths = Vec::new();
        collect_paths(tokens, &module_of(file), &mut paths);
        let file_of = |path: &RustPath| (0..=path.len()).rev().find_map(|len| modules.get(&path[..len]).copied());
        imports.insert(file, paths.iter().filter_map(file_of).filter(|other| other != file).collect());
    }
    Ok(search("lib.rs", &imports, &mut Vec::new(), &mut BTreeSet::new()))
}

fn module_of(file: &str) -> RustPath {
    let names = file.trim_end_matches(".rs").split('/');
    names.filter(|name| !["lib", "mod"].contains(name)).map(String::from).collect()
}

/// A depth-first search. `stack` has the files that led here, and `done` those from which no cycle can be reached.
fn search<'a>(
    file: &'a str,
    imports: &Imports<'a>,
    stack: &mut Vec<&'a str>,
    done: &mut BTreeSet<&'a str>,
) -> Option<Vec<&'a str>> {
    if let Some(start) = stack.iter().position(|&earlier| earlier == file) {
        return Some([&stack[start..], &[file]].concat());
    }
    if done.contains(file) {
        return None;
    }
    stack.push(file);
    let cycle = imports.get(file).into_iter().flatten().find_map(|next| search(next, imports, stack, done));
    stack.pop();
    done.insert(file);
    cycle
}

/// Adds the paths that `tokens`, which are inside `module`, name.
fn collect_paths(tokens: TokenStream, module: &[String], paths: &mut Vec<RustPath>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let mut rest = tokens.as_slice();
    while let [first, after @ ..] = rest {
        rest = match (first, after) {
            (TokenTree::Group(attribute), _) if attribute.stream().to_string().replace(' ', "") == "cfg(test)" => {
                skip_item(after)
            }
            (TokenTree::Group(group), _) => {
                collect_paths(group.stream(), module, paths);
                after
            }
            (TokenTree::Ident(word), [TokenTree::Ident(name), body, after @ ..]) if word == "mod" => {
                let inner = [module, &[name.to_string()]].concat();
                if let TokenTree::Group(body) = body {
                    collect_paths(body.stream(), &inner, paths);
                }
                paths.push(inner);
                after
            }
            (TokenTree::Ident(word), [TokenTree::Punct(colon), ..])
                if (word == "crate" || word == "super") && colon.as_char() == ':' =>
            {
                read_path(rest, module.to_vec(), paths)
            }
            _ => after,
        };
    }
}

/// Returns the tokens after the item, field or variant that `tokens` start with.
fn skip_item(tokens: &[TokenTree]) -> &[TokenTree] {
    let is_end = |token: &TokenTree| match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        TokenTree::Punct(mark) => [';', ','].contains(&mark.as_char()),
        _ => false,
    };
    tokens.iter().position(is_end).map_or(&[], |end| &tokens[end + 1..])
}

/// Reads `a::b::c` or `a::{b, c::d}` onto `path`, and returns the tokens after it.
fn read_path<'a>(mut tokens: &'a [TokenTree], mut path: RustPath, paths: &mut Vec<RustPath>) -> &'a [TokenTree] {
    loop {
        match tokens {
            [TokenTree::Ident(name), after @ ..] => {
                match name.to_string().as_str() {
                    "crate" => path.clear(),
                    "super" => path.truncate(path.len().saturating_sub(1)),
                    "self" => {}
                    name => path.push(name.into()),
                }
                tokens = after;
            }
            [TokenTree::Group(list), after @ ..] if list.delimiter() == Delimiter::Brace => {
                let list: Vec<_> = list.stream().into_iter().collect();
                let branches = list.split(|token| matches!(token, TokenTree::Punct(mark) if mark.as_char() == ','));
                for branch in branches.filter(|branch| !branch.is_empty()) {
                    read_path(branch, path.clone(), paths);
                }
                return after;
            }
            _ => {}
        }
        match tokens {
            [TokenTree::Punct(a), TokenTree::Punct(b), after @ ..] if [a.as_char(), b.as_char()] == [':'; 2] => {
                tokens = after;
            }
            _ => {
                paths.push(path);
                return tokens;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cycle in a crate in which `a.rs` uses `d/b.rs`, and that file has this text.
    fn cycle(text: &str) -> Option<String> {
        let files = [
            ("lib.rs", "mod a; mod c; mod d; pub use crate::a::A;"),
            ("a.rs", "use crate::d::b::B;"),
            ("c.rs", ""),
            ("d/mod.rs", "pub(crate) mod b;"),
            ("d/b.rs", text),
        ];
        let files = files.into_iter().map(|(name, text)| (name.to_owned(), text.to_owned())).collect();
        find_cycle(&files).unwrap().map(|cycle| cycle.join(" "))
    }

    #[test]
    fn a_cycle_is_found_however_the_path_is_written() {
        for text in [
            "use crate::a::A;",
            "use super::super::a::{self, A};",
            "use crate::{c::C, a};",
            "fn f() { format!(\"{}\", crate::a::name()) }",
            "mod inner { use super::super::super::a::*; }",
            "struct S { #[cfg(test)] a: u8, b: crate::a::A }",
            "#[cfg(test)] mod tests {} use crate::a::A;",
        ] {
            assert_eq!(cycle(text).as_deref(), Some("a.rs d/b.rs a.rs"), "{text}");
        }
    }

    #[test]
    fn a_file_may_not_import_from_the_module_that_declares_it() {
        assert_eq!(cycle("use super::Shared;").as_deref(), Some("d/b.rs d/mod.rs d/b.rs"));
        assert_eq!(cycle("use crate::A;").as_deref(), Some("lib.rs a.rs d/b.rs lib.rs"));
    }

    #[test]
    fn comments_strings_visibility_and_tests_are_no_imports() {
        for text in [
            "use crate::c::{C, D};",
            "/// [`crate::a::A`]\npub(crate) const TEXT: &str = \"crate::a\"; pub(super) fn f() {}",
            "#[cfg(test)] mod tests { use crate::a::A; }",
            "mod inner { use super::B; }",
        ] {
            assert_eq!(cycle(text), None, "{text}");
        }
    }
}
