//! Turns the entries of a parsed file into lists of rules, by expanding variables and braces.

use agsh_patterns::address::{self, Block};
use agsh_patterns::pattern::{PathVariables, Pattern};

use crate::error::Error;
use crate::model::rules::{Author, Kind, List, MAX_PATTERNS, PRIVATE_DIRS, Rule};
use crate::syntax::document::Body;
use crate::syntax::source::Source;
use crate::syntax::values::Entry;

impl List {
    /// Builds all lists of one parsed file.
    pub fn all_in(source: &Source, body: &Body, author: Author, places: &PathVariables) -> Result<Vec<Self>, Error> {
        let mut remaining = MAX_PATTERNS;
        let mut lists = Vec::new();
        for (&kind, entries) in &body.lists {
            let mut list = Self::new(kind, author, Vec::new());
            for entry in entries {
                let error_at =
                    |problem: String| source.error(entry.span.clone(), &format!("in `{}`: {problem}", kind.key()));
                let rule = expand(kind, source, entry, places).map_err(error_at)?;
                let count = rule.patterns.len() + rule.blocks.len() + rule.names.len();
                if count > remaining {
                    let problem =
                        format!("this passes the limit of {MAX_PATTERNS} patterns; name directories, not files");
                    return Err(error_at(problem));
                }
                remaining -= count;
                if entry.text.starts_with('!') {
                    list.carve_outs.push(rule);
                } else {
                    list.rules.push(rule);
                }
            }
            if list.rules.is_empty()
                && let Some(entry) = entries.first()
            {
                let problem = "this carves out of nothing; `!` reaches only the rules of its own list in its own file";
                return Err(source.error(entry.span.clone(), problem));
            }
            list.cut_holes()?;
            lists.push(list);
        }
        Ok(lists)
    }

    /// Subtracts the address carve-outs from the rules, because the kernel's address rules cannot express exceptions.
    fn cut_holes(&mut self) -> Result<(), Error> {
        let holes: Vec<Block> = self.carve_outs.iter_mut().flat_map(|rule| std::mem::take(&mut rule.blocks)).collect();
        let too_many = || Error::TooComplex { what: "address ranges", limit: address::MAX_PIECES };
        let mut pieces = 0;
        for rule in &mut self.rules {
            rule.blocks = address::subtract(std::mem::take(&mut rule.blocks), &holes).ok_or_else(too_many)?;
            pieces += rule.blocks.len();
            if pieces > address::MAX_PIECES {
                return Err(too_many());
            }
        }
        Ok(())
    }
}

pub(crate) fn expand(kind: Kind, source: &Source, entry: &Entry, places: &PathVariables) -> Result<Rule, String> {
    let text = entry.text.strip_prefix('!').map_or(entry.text.as_str(), str::trim_start);
    let mut rule = Rule {
        origin: source.origin(entry.span.start),
        text: entry.text.clone(),
        reason: entry.reason.clone(),
        ..Rule::default()
    };
    if let Some(actions) = kind.actions(text) {
        match address::parse_names(text, actions)? {
            Some(names) => rule.names.push(names),
            None => rule.blocks = Block::parse(text, actions)?,
        }
        return Ok(rule);
    }
    let has_sockets = matches!(kind, Kind::Unix | Kind::NetDeny | Kind::QuietUnix | Kind::Unguard);
    rule.patterns = Pattern::expand(text, places, has_sockets)?;
    if kind == Kind::Unguard && entry.text.starts_with('!') {
        return Err("this takes no `!`; name just the paths that the run needs".into());
    }
    // The table cannot tell a directory from a file, so a wildcard would grant the files that it matches.
    if kind == Kind::Listing
        && (entry.text.starts_with('!') || rule.patterns.iter().any(|it| it.as_literal().is_none()))
    {
        return Err("this takes no wildcard and no `!`; name each directory, or use fs.read".into());
    }
    if !kind.is_exact() {
        rule.patterns.iter_mut().for_each(Pattern::trim_any_depth);
    }
    let can_be_private = |pattern: &Pattern| PRIVATE_DIRS.contains(&pattern.to_string().as_str());
    if kind == Kind::Private && (entry.text.starts_with('!') || !rule.patterns.iter().all(can_be_private)) {
        return Err(format!("this cannot be private; use one of: {}", PRIVATE_DIRS.join(", ")));
    }
    Ok(rule)
}
