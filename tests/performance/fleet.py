"""Sweeps stand-ins for 1,000 GPUs: what is found, and what it costs.

python3 -m tests.performance.fleet [--sweeps N] [--card-noise SHARE] [--picture FILE]

The page is opened only if `chromium` is on the PATH.
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.fleet import Fleet, Noise, planted
from tests.support.programs import QUANTCTL, memory, quantctl


def findings(sweeps: int, noise: Noise, folder: Path) -> None:
    counts: Counter[str] = Counter()
    baseline, longest = folder / "baseline.json", 0
    with Fleet(125, models=2, noise=noise) as fleet:
        for fleet.seed in range(sweeps):
            baseline.write_text(quantctl("bench", *fleet.flags(), "--json").stdout)
            with planted(fleet) as due:
                result = quantctl("bench", *fleet.flags(), "--json", "--baseline", baseline, code=1)
            found = {one["device"]: one["kind"] for one in json.loads(result.stdout)["findings"]}
            counts.update(f"planted {kind}: {found.get(card)}" for card, kind in due.items())
            counts.update(f"healthy: {found[card]}" for card in found.keys() - due.keys())
            answer = result.stderr.partition("Needs attention:")[2]
            assert all(card in answer for card in found)
            longest = max(longest, len(answer.splitlines()))
    print(f"{sweeps} sweeps of 997 healthy cards and 3 planted ones:", dict(sorted(counts.items())))
    print(f"The longest answer has {longest} lines")


def cost(*flags: str) -> tuple[float, float, int]:
    """A sweep's seconds, and the client's seconds of CPU and peak bytes."""
    start, peak = time.perf_counter(), 0
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with subprocess.Popen(
        [QUANTCTL, "bench", *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            peak = max(peak, memory(process.pid, "VmHWM"))
            time.sleep(0.005)
    assert process.returncode == 0
    used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])
    return time.perf_counter() - start, used, peak


def growth(folder: Path) -> None:
    for hosts in (25, 250):
        with Fleet(hosts, cards=4, models=2) as fleet:
            runs = [cost(*fleet.flags(), "--json", f"--html={folder}/page.html") for _ in range(5)]
        seconds, used, peak = map(statistics.median, zip(*runs, strict=True))
        print(f"{4 * hosts} GPUs: {seconds:.2f} s, {used:.2f} s of CPU, {peak / 1e6:.0f} MB")


def chromium(page: Path, picture: Path, height: int) -> float:
    """The seconds from starting the browser until it has drawn the page, and ended."""
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--hide-scrollbars"]
    flags += [f"--user-data-dir={page.parent}/profile", f"--window-size=1180,{height}"]
    start = time.perf_counter()
    command = ["chromium", *flags, f"--screenshot={picture}", page.as_uri()]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return time.perf_counter() - start


def page(folder: Path, picture: Path) -> None:
    flags = [f"--history={folder}/history", f"--html={folder}/page.html", "--fail-on=none"]
    with Fleet(125, models=2) as fleet:
        for night in range(31):
            if night == 18:
                hot = fleet.hosts[40].cards[3]
                hot.speed, hot.throttle_reasons = 0.86, ("hardware_thermal",)
                hot.readings = {"sm_clock_mhz": 1305, "temperature_celsius": 88}
            if night == 26:
                fleet.hosts[72].cards[6].kernels = {"nvfp4:amax": 0.9}
                fleet.hosts[72].cards[6].readings = {"power_limit_watts": 400}
            if night == 30:
                del fleet.hosts[17].cards[2]
                fleet.hosts[101].cards[0].other_processes = 1
            seconds, _, peak = cost(*fleet.flags(), *flags)
    size = (folder / "page.html").stat().st_size
    print(
        f"With 30 sweeps of history: {seconds:.1f} s, {peak / 1e6:.0f} MB; page {size / 1e6:.1f} MB"
    )
    if shutil.which("chromium"):
        (folder / "empty.html").write_text("<!doctype html>")
        for name in ("empty.html", "page.html"):
            taken = statistics.median(chromium(folder / name, picture, 1190) for _ in range(5))
            print(f"Chromium starts, draws {name} and ends in {taken:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=100)
    parser.add_argument("--card-noise", type=float, default=Noise().card)
    parser.add_argument("--picture", type=Path, help="where the page's screenshot goes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        findings(options.sweeps, Noise(card=options.card_noise), folder)
        growth(folder)
        page(folder, (options.picture or folder / "page.png").resolve())


if __name__ == "__main__":
    main()
