"""Prints how many test cases passed, failed and were skipped, from Bazel's build event files."""

import json
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def outcome(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    return "passed" if case.find("skipped") is None else "skipped"


def count(events: Path) -> Counter[str]:
    total: Counter[str] = Counter()
    for line in events.read_text().splitlines():
        result = json.loads(line).get("testResult")
        if result is None:
            continue
        cases: Counter[str] = Counter()
        for file in result.get("testActionOutput", []):
            if file["name"] == "test.xml":
                report = ElementTree.parse(unquote(urlparse(file["uri"]).path))
                cases.update(map(outcome, report.iter("testcase")))
        # A test program can fail after its last case, as when a sanitizer finds a leak.
        if result.get("status") != "PASSED":
            cases["failed"] = max(cases["failed"], 1)
        total += cases
    return total


def main() -> None:
    total = sum((count(Path(name)) for name in sys.argv[1:]), Counter[str]())
    print(total["passed"], total["failed"], total["skipped"])


if __name__ == "__main__":
    main()
