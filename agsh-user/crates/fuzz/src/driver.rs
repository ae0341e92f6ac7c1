//! Feeds inputs to a fuzz target.

use std::panic::{catch_unwind, resume_unwind};

use proptest::prelude::RngExt as _;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// The number of mutated inputs under `cargo test`. It shows that a target still works, in a fraction of a second.
const QUICK_CASES: usize = 400;

/// Runs the fuzz target `check`, which panics when it finds a bug. `seeds` are well-formed inputs, and `words` is a
/// space-separated dictionary of tokens of their syntax.
pub fn run(seeds: &[impl AsRef<[u8]>], words: &str, check: fn(&[u8])) {
    let seeds: Vec<_> = seeds.iter().map(AsRef::as_ref).collect();
    let words: Vec<_> = words.split(' ').map(str::as_bytes).collect();
    #[cfg(fuzzing)]
    if let Some(directory) = std::env::var_os("AGSH_FUZZ_DIR") {
        return run_libfuzzer(directory.as_ref(), &seeds, &words, check);
    }
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mutated = (0..QUICK_CASES).map(|case| mutate(seeds[case % seeds.len()], &words, &mut random));
    for input in seeds.iter().map(|seed| seed.to_vec()).chain(mutated) {
        if let Err(panic) = catch_unwind(|| check(&input)) {
            eprintln!("the input was b\"{}\"", input.escape_ascii());
            resume_unwind(panic);
        }
    }
}

/// Applies one to three random edits to `seed`. Each replaces up to two bytes with a word, a random byte or nothing.
fn mutate(seed: &[u8], words: &[&[u8]], random: &mut TestRng) -> Vec<u8> {
    let mut below = |bound: usize| random.random_range(0..bound);
    let mut input = seed.to_vec();
    for _ in 0..=below(3) {
        let start = below(input.len() + 1);
        let byte = [below(256).to_le_bytes()[0]];
        let end = input.len().min(start + below(3));
        let piece = [words[below(words.len())], words[below(words.len())], &byte, &[]][below(4)];
        input.splice(start..end, piece.iter().copied());
    }
    input
}

/// Runs `check` under libFuzzer. This ends the process, with a failure if an input panics or exceeds a resource limit.
#[cfg(fuzzing)]
fn run_libfuzzer(directory: &std::path::Path, seeds: &[&[u8]], words: &[&[u8]], check: fn(&[u8])) {
    let corpus = directory.join("corpus");
    let dictionary = directory.join("dictionary");
    std::fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
    let spell =
        |word: &&[u8]| format!("\"{}\"\n", word.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>());
    std::fs::write(&dictionary, words.iter().map(spell).collect::<String>()).unwrap();
    // xtask starts the process with SIGALRM blocked. Only this thread unblocks it, because libFuzzer detects a hang
    // only if its timer interrupts the thread that runs the target.
    nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGALRM).thread_unblock().unwrap();
    let mut arguments = vec!["fuzz".into(), format!("-dict={}", dictionary.display())];
    arguments.extend(std::env::var("AGSH_FUZZ_ARGS").unwrap().lines().map(String::from));
    agsh_sys::libfuzzer::run(&arguments, check);
}
