//! Counts tests from the closing lines of cargo and pytest.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub passed: u32,
    pub failed: u32,
}

impl Tally {
    /// Adds the result of one test binary, if `line` is that.
    pub fn read_cargo(&mut self, line: &str) {
        if let Some(counts) = line.strip_prefix("test result: ") {
            *self += Self::parse(counts);
        }
    }

    /// Takes the counts of a line like `== 1 failed, 2 passed in 0.1s ==`. A test's own output may look
    /// the same, so the last such line wins.
    pub fn read_pytest(&mut self, line: &str) {
        if let Some((counts, time)) = line.trim_matches(['=', ' ']).split_once(" in ")
            && counts.starts_with(|c: char| c.is_ascii_digit())
            && time.split_once('s').is_some_and(|(seconds, _)| seconds.parse::<f64>().is_ok())
        {
            *self = Self::parse(counts);
        }
    }

    fn parse(counts: &str) -> Self {
        let words: Vec<_> = counts.split([' ', ',', ';']).collect();
        let mut tally = Self::default();
        for pair in words.windows(2) {
            match (pair[0].parse::<u32>(), pair[1]) {
                (Ok(count), "passed") => tally.passed += count,
                (Ok(count), "failed" | "error" | "errors") => tally.failed += count,
                _ => {}
            }
        }
        tally
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
    }
}

impl std::fmt::Display for Tally {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} passed, {} failed", self.passed, self.failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_results_of_cargo_add_up() {
        let mut tally = Tally::default();
        tally.read_cargo("test result: ok. 12 passed; 0 failed; 0 ignored; 0 measured; finished in 0.01s");
        tally.read_cargo("test seen::5 passed ... ok");
        tally.read_cargo("test result: FAILED. 3 passed; 2 failed; 0 ignored; 0 measured; finished in 0.01s");
        assert_eq!(tally, Tally { passed: 15, failed: 2 });
    }

    #[test]
    fn the_last_summary_of_pytest_counts_and_its_errors_are_failures() {
        let mut tally = Tally::default();
        tally.read_pytest("99 passed in 0.10s");
        tally.read_pytest("===== 1 failed, 7 passed, 3 deselected, 2 errors in 75.20s (0:01:15) =====");
        tally.read_pytest("4 files in some directory");
        assert_eq!(tally, Tally { passed: 7, failed: 3 });
    }
}
