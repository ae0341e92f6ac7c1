//! Combines all patterns into one nondeterministic automaton over bytes.
//!
//! Patterns share their prefixes in a trie. The node at the end of a pattern has a mark, which is a bit that identifies
//! a [`Clause`]. All patterns with the same clause share one mark, so a state need not record which rule matched.

use agsh_common::rights::Rights;
use agsh_patterns::glob::{Class, Token, is_continuation};
use agsh_patterns::pattern::{Part, Pattern};

use crate::compile::automaton::fast_map::FastMap;
use crate::error::Error;
use crate::model::effect::{DEVICES, Effect, Reach, protects_ancestors};
use crate::model::rules::List;
use crate::model::sealed::SealedManifest;

/// A set of marks, one bit each.
pub(crate) type Marks = u128;
pub(crate) type NodeId = u32;

pub(crate) const PATH_ROOT: NodeId = 0;
pub(crate) const SOCKET_ROOT: NodeId = 1;
const IN_PRIVATE: Marks = 1;
const IN_KEPT: Marks = 1 << 1;
const UNGUARDED: Marks = 1 << 2;
/// The most nodes. There is about one for each byte of all patterns, with shared prefixes counted once.
const MAX_NODES: usize = 1 << 17;

/// The set of bytes that an edge accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Label {
    Byte(u8),
    Any,
    NotSlash,
    Continuation,
    Class { class: Class, first: bool, slash: bool },
}

impl Label {
    pub(crate) fn accepts(self, byte: u8) -> bool {
        match self {
            Self::Byte(own) => own == byte,
            Self::Any => true,
            Self::NotSlash => byte != b'/',
            Self::Continuation => is_continuation(byte),
            Self::Class { class, first, slash } => (slash || byte != b'/') && class.begins_with(byte, first),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Node {
    pub edges: Vec<(Label, NodeId)>,
    /// Epsilon transitions: the nodes that are reached from this one without consuming a byte.
    pub epsilon: Vec<NodeId>,
    /// The marks of a path that ends at this node.
    pub marks: Marks,
    /// The marks of this node and of every node that is reachable from it.
    pub reachable_marks: Marks,
    /// The node loops on every byte, so every longer path has its marks too.
    pub is_tail: bool,
}

/// The meaning of one mark: an effect, and the conditions under which it applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Clause {
    pub effect: Effect,
    /// The marks that cancel the effect: that of the list's carve-outs and, for a guard, that of `unguard`.
    unless: Marks,
    /// The subset of `unless` that counts only if it matched above the name that the clause protects.
    above: Marks,
    reach: Reach,
}

impl Clause {
    /// Returns the clause for a mark that has no effect itself, and only serves as a condition of other clauses.
    fn plain() -> Self {
        Self { effect: Effect::default(), unless: 0, above: 0, reach: Reach::Both }
    }

    /// Whether the effect applies. Conditions that need a mark are tested against `enabling`, and conditions that a
    /// mark violates are tested against `blocking`.
    pub(crate) fn applies(&self, enabling: Marks, blocking: Marks) -> bool {
        blocking & self.unless == 0
            && match self.reach {
                Reach::Both => true,
                Reach::Private => blocking & IN_KEPT == 0,
                Reach::Host => blocking & IN_PRIVATE == 0 || enabling & IN_KEPT != 0,
            }
    }

    /// Whether the effect applies to every longer path. All such paths have the `certain` marks, and may have the
    /// `possible` ones.
    pub(crate) fn is_settled(&self, certain: Marks, possible: Marks) -> bool {
        self.applies(certain, possible & !self.above | certain)
    }

    /// Returns the marks that [`Self::applies`] tests.
    pub(crate) fn depends_on(&self) -> Marks {
        self.unless
            | match self.reach {
                Reach::Both => 0,
                Reach::Private => IN_KEPT,
                Reach::Host => IN_PRIVATE | IN_KEPT,
            }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Step {
    Take(Label),
    Repeat(Label),
    AnyDepth,
}

#[derive(Debug)]
pub(crate) struct Nfa {
    pub(crate) nodes: Vec<Node>,
    /// The clause of each mark, indexed by the mark's bit position.
    pub(crate) clauses: Vec<Clause>,
    children: FastMap<(NodeId, Step), NodeId>,
    tails: FastMap<Marks, NodeId>,
}

impl Nfa {
    /// Builds the automaton for the rules of `sealed`, and for those of a `ceiling` to compare them with.
    pub(crate) fn new(sealed: &SealedManifest, ceiling: &[List]) -> Result<Self, Error> {
        let mut nfa = Self::for_mounts_of(sealed)?;
        for pattern in sealed.unguarded() {
            nfa.add(pattern, UNGUARDED, true, 0)?;
        }
        for list in sealed.lists.iter().filter(|list| list.kind.grants() || list.kind.restricts()) {
            let effects = [Effect::of(list.kind), Effect::for_ancestor_of(list.kind)];
            nfa.add_list(list, effects, |pattern| Reach::of(pattern, list, &sealed.private))?;
        }
        for list in ceiling {
            let effect = Effect { allowed_by_ceiling: Effect::of(list.kind).granted, ..Effect::default() };
            nfa.add_list(list, [effect, Effect::default()], |_| Reach::Both)?;
        }
        Ok(nfa.finish())
    }

    /// Builds an automaton that grants a path exactly the rights that `lists` grant or take. It is as small as the
    /// lists, and its rights add up over a file's mounts as denies must.
    pub(crate) fn of_concerned_rights(sealed: &SealedManifest, lists: &[List]) -> Result<Self, Error> {
        let mut nfa = Self::for_mounts_of(sealed)?;
        for list in lists {
            let Effect { granted, denied, .. } = Effect::of(list.kind);
            let effects = [granted | denied, Rights::WRITE].map(|granted| Effect { granted, ..Effect::default() });
            nfa.add_list(list, effects, |pattern| Reach::of(pattern, list, &[]))?;
        }
        Ok(nfa.finish())
    }

    /// Returns an automaton without rules, which knows the run's private directories.
    fn for_mounts_of(sealed: &SealedManifest) -> Result<Self, Error> {
        let mut nfa = Self {
            nodes: vec![Node::default(), Node::default()],
            clauses: vec![Clause::plain(); 3],
            children: FastMap::default(),
            tails: FastMap::default(),
        };
        for (paths, mark) in [(&sealed.private, IN_PRIVATE), (&sealed.kept, IN_KEPT)] {
            for path in paths {
                nfa.add(&Pattern::literal(path), mark, true, 0)?;
            }
        }
        for path in DEVICES {
            nfa.add(&Pattern::literal(path.as_ref()), IN_PRIVATE, true, 0)?;
        }
        Ok(nfa)
    }

    fn finish(mut self) -> Self {
        self.merge_suffixes();
        self.compute_reachable_marks();
        self
    }

    /// The second of the effects is that on the ancestors of a protected path.
    fn add_list(
        &mut self,
        list: &List,
        [effect, on_ancestors]: [Effect; 2],
        reach: impl Fn(&Pattern) -> Reach,
    ) -> Result<(), Error> {
        let carved = if list.carved().next().is_some() { self.new_mark(Clause::plain())? } else { 0 };
        for pattern in list.carved() {
            self.add(pattern, carved, true, 0)?;
        }
        let unless = if list.author.is_guard() { carved | UNGUARDED } else { carved };
        for pattern in list.patterns() {
            let above = if list.is_carved_only_from_above() { carved } else { 0 };
            let clause = Clause { effect, unless, above, reach: reach(pattern) };
            let mark = self.mark(clause)?;
            let guard = Clause { effect: on_ancestors, ..clause };
            let ancestor_mark = if protects_ancestors(list.kind) { self.mark(guard)? } else { 0 };
            self.add(pattern, mark, !list.kind.is_exact(), ancestor_mark)?;
        }
        Ok(())
    }

    fn mark(&mut self, clause: Clause) -> Result<Marks, Error> {
        match self.clauses.iter().position(|known| *known == clause) {
            Some(index) => Ok(1 << index),
            None => self.new_mark(clause),
        }
    }

    fn new_mark(&mut self, clause: Clause) -> Result<Marks, Error> {
        if self.clauses.len() == Marks::BITS as usize {
            return Err(Error::Invalid("too many lists have `!` carve-outs; merge some roles".into()));
        }
        self.clauses.push(clause);
        Ok(1 << (self.clauses.len() - 1))
    }

    /// Adds `pattern`, and sets `mark` on its matches, and beneath them too if `covers` is true. Sets `ancestor_mark`
    /// on each proper prefix that ends in a literal name.
    fn add(&mut self, pattern: &Pattern, mark: Marks, covers: bool, ancestor_mark: Marks) -> Result<(), Error> {
        let parts = match pattern {
            Pattern::Path(parts) => parts,
            Pattern::Abstract(glob) => {
                let end = self.add_name(SOCKET_ROOT, glob.tokens.iter().copied(), true)?;
                self.node(end).marks |= mark;
                return Ok(());
            }
        };
        let mut at = PATH_ROOT;
        for (index, part) in parts.iter().enumerate() {
            at =
                self.child(at, if *part == Part::AnyDepth { Step::AnyDepth } else { Step::Take(Label::Byte(b'/')) })?;
            match part {
                Part::AnyDepth => {}
                Part::Glob(glob) => at = self.add_name(at, glob.tokens.iter().copied(), false)?,
                Part::Literal(name) => {
                    at = self.add_name(at, name.bytes().map(Token::Byte), false)?;
                    if index + 1 < parts.len() {
                        self.node(at).marks |= ancestor_mark;
                    }
                }
            }
        }
        self.node(at).marks |= mark;
        if covers {
            let edge = (Label::Byte(b'/'), self.tail(mark)?);
            if !self.node(at).edges.contains(&edge) {
                self.node(at).edges.push(edge);
            }
        }
        Ok(())
    }

    fn add_name(&mut self, start: NodeId, tokens: impl Iterator<Item = Token>, slash: bool) -> Result<NodeId, Error> {
        tokens.enumerate().try_fold(start, |at, (index, token)| match token {
            Token::Byte(byte) => self.child(at, Step::Take(Label::Byte(byte))),
            Token::Star => self.child(at, Step::Repeat(if slash { Label::Any } else { Label::NotSlash })),
            Token::Class(class) => {
                let begun = self.child(at, Step::Take(Label::Class { class, first: index == 0, slash }))?;
                if class.negated { self.child(begun, Step::Repeat(Label::Continuation)) } else { Ok(begun) }
            }
        })
    }

    fn child(&mut self, parent: NodeId, step: Step) -> Result<NodeId, Error> {
        if let Some(&child) = self.children.get(&(parent, step)) {
            return Ok(child);
        }
        let child = self.new_node()?;
        self.children.insert((parent, step), child);
        match step {
            Step::Take(label) => self.node(parent).edges.push((label, child)),
            Step::Repeat(label) => {
                self.node(parent).epsilon.push(child);
                self.node(child).edges.push((label, child));
            }
            Step::AnyDepth => {
                let within = self.new_node()?;
                self.node(parent).epsilon.push(child);
                self.node(child).edges.push((Label::Byte(b'/'), within));
                self.node(within).edges.push((Label::NotSlash, within));
                self.node(within).epsilon.push(child);
            }
        }
        Ok(child)
    }

    fn tail(&mut self, mark: Marks) -> Result<NodeId, Error> {
        if let Some(&tail) = self.tails.get(&mark) {
            return Ok(tail);
        }
        let tail = self.new_node()?;
        *self.node(tail) = Node { edges: vec![(Label::Any, tail)], marks: mark, is_tail: true, ..Node::default() };
        self.tails.insert(mark, tail);
        Ok(tail)
    }

    fn new_node(&mut self) -> Result<NodeId, Error> {
        let count = self.nodes.len();
        self.nodes.push(Node::default());
        match NodeId::try_from(count) {
            Ok(id) if count < MAX_NODES => Ok(id),
            _ => Err(Error::TooComplex { what: "bytes of distinct patterns", limit: MAX_NODES }),
        }
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    /// Merges the nodes that accept the same suffixes with the same marks, by redirecting edges. Otherwise the same
    /// rules under two prefixes, such as `${git_dir}` and `**/.git`, would double the states.
    fn merge_suffixes(&mut self) {
        const ITSELF: NodeId = NodeId::MAX;
        let mut representatives: Vec<NodeId> = (0..).take(self.nodes.len()).collect();
        let mut known = FastMap::default();
        // Children have higher ids than their parent, so in reverse order their representatives are already known.
        for index in (0..self.nodes.len()).rev() {
            let id = representatives[index];
            let is_own_loop = self.nodes.get(index + 1).is_some_and(|within| within.epsilon == [id]);
            let node = &mut self.nodes[index];
            // The second node of a `**` points back at the first, and is merged only as a part of it.
            if node.epsilon.iter().any(|&target| target < id) {
                continue;
            }
            for target in node.edges.iter_mut().map(|(_, target)| target).chain(&mut node.epsilon) {
                *target = representatives[*target as usize];
            }
            let relative = |target| if target == id || (is_own_loop && target == id + 1) { ITSELF } else { target };
            let mut edges: Vec<_> = node.edges.iter().map(|&(label, target)| (relative(target), label)).collect();
            edges.sort_unstable();
            representatives[index] = *known.entry((edges, node.epsilon.clone(), node.marks)).or_insert(id);
        }
    }

    /// Computes [`Node::reachable_marks`] as a fixed point. Nearly all edges point to later nodes, so a few reverse
    /// passes suffice.
    fn compute_reachable_marks(&mut self) {
        let mut changed = true;
        while changed {
            changed = false;
            for index in (0..self.nodes.len()).rev() {
                let node = &self.nodes[index];
                let targets = node.edges.iter().map(|(_, target)| target).chain(&node.epsilon);
                let reachable_marks =
                    targets.fold(node.marks, |marks, &target| marks | self.nodes[target as usize].reachable_marks);
                changed |= reachable_marks != node.reachable_marks;
                self.nodes[index].reachable_marks = reachable_marks;
            }
        }
    }
}
