"""Runs modules of CPython's test suite, and writes each test's outcome to outcomes.json."""

import json
import sys
import unittest

result = unittest.TestResult()
suite = unittest.defaultTestLoader.loadTestsFromNames([f"test.{name}" for name in sys.argv[1:]])


def names(test):
    if isinstance(test, unittest.TestSuite):
        return [name for part in test for name in names(part)]
    return [test.id()]


outcomes = {name: ["passed", ""] for name in names(suite)}
suite.run(result)
for outcome, tests in [("skipped", result.skipped), ("failed", result.failures + result.errors)]:
    for test, detail in tests:
        # A subtest counts for its test.
        outcomes[getattr(test, "test_case", test).id()] = [outcome, detail]
with open("outcomes.json", "w") as file:
    json.dump(outcomes, file)
