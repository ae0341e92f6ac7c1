//! Which of the black-box tests the user has asked for.

use std::path::Path;

use anyhow::{Result, ensure};

pub const HOST_SUITE: &str = "tests/host";
pub const GUEST_SUITE: &str = "tests/guest";
pub const NO_BPF_SUITE: &str = "tests/no_bpf";
/// pytest's exit status when its arguments select nothing.
const NO_TESTS: i32 = 5;

/// The user's arguments for pytest. Paths are kept apart so that a guest's test never runs on this machine.
pub struct Selection<'a> {
    pub paths: Vec<&'a str>,
    pub options: Vec<&'a str>,
    /// An expression of pytest's markers. A `-m` among the options replaces it.
    pub marker: Option<&'static str>,
}

impl<'a> Selection<'a> {
    pub fn parse(arguments: &'a [String]) -> Result<Self> {
        let mut selection = Self { paths: Vec::new(), options: Vec::new(), marker: None };
        let mut previous = "";
        for argument in arguments {
            let path = Path::new(argument.trim_start_matches("./").split("::").next().unwrap_or_default());
            let is_path = path.iter().any(|part| part == "tests") || path.extension().is_some_and(|end| end == "py");
            if !is_path || argument.starts_with('-') || ["--deselect", "--ignore", "-k"].contains(&previous) {
                selection.options.push(argument);
            } else {
                let known = [HOST_SUITE, GUEST_SUITE, NO_BPF_SUITE].iter().any(|suite| path.starts_with(suite));
                ensure!(
                    known && !argument.contains("../"),
                    "{argument} must start with tests/host, tests/guest or tests/no_bpf"
                );
                selection.paths.push(argument.trim_start_matches("./"));
            }
            previous = argument;
        }
        Ok(selection)
    }

    fn paths_in(&self, suite: &'a str) -> Vec<&'a str> {
        if self.paths.is_empty() {
            return vec![suite];
        }
        self.paths.iter().copied().filter(|path| Path::new(path).starts_with(suite)).collect()
    }

    pub fn includes(&self, suite: &'a str) -> bool {
        !self.paths_in(suite).is_empty()
    }

    /// The interpreter's arguments for one suite.
    pub fn arguments(&self, suite: &'a str) -> Vec<&'a str> {
        let mut arguments = vec!["-m", "pytest", "--color=no"];
        if let Some(marker) = self.marker {
            arguments.extend(["-m", marker]);
        }
        [arguments.as_slice(), &self.paths_in(suite), &self.options].concat()
    }

    /// A filter may leave a suite with nothing to run. Without one, an empty suite is broken.
    pub fn accepts(&self, status: i32) -> bool {
        status == 0 || (status == NO_TESTS && !self.options.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn a_path_goes_only_to_its_own_suite() {
        let arguments = words("-x ./tests/guest/test_a.py::test_b --deselect tests/host/test_c.py");
        let selection = Selection::parse(&arguments).unwrap();
        assert!(!selection.includes(HOST_SUITE) && !selection.includes("tests/no_bpf"));
        assert_eq!(
            selection.arguments("tests/guest").join(" "),
            "-m pytest --color=no tests/guest/test_a.py::test_b -x --deselect tests/host/test_c.py"
        );
    }

    #[test]
    fn a_path_that_could_run_guest_tests_on_the_host_is_refused() {
        for path in ["tests", "tests/", "tests/host/../guest", "/src/agsh/tests/guest", "test_a.py"] {
            assert!(Selection::parse(&words(path)).is_err(), "{path}");
        }
        assert!(Selection::parse(&words("tests/host")).unwrap().includes(HOST_SUITE));
    }

    #[test]
    fn an_empty_suite_passes_only_under_a_filter() {
        assert!(Selection::parse(&words("-k rename")).unwrap().accepts(NO_TESTS));
        assert!(!Selection::parse(&[]).unwrap().accepts(NO_TESTS));
    }
}
