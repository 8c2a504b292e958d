"""Measures how two clients share one device, with 4 and with 64 calls in flight.

python3 -m tests.performance.sharing

It runs on a stand-in device that does one launch at a time, and on a GPU if there is one. A cast's
time on the device goes by its rows, so rows a second tell each client's share.
"""

import subprocess

from tests.support.programs import Daemon, on_test_devices, program, quantctl_json

# The rows of each client's casts. Calls of under 1 MiB and larger ones have separate queues.
ON_STAND_IN = [(16, 16), (128, 128), (16, 128), (128, 16)]
ON_GPU = [(65536, 65536), (131072, 65536), (131072, 16384), (32768, 65536)]


def rates(daemon: Daemon, transport: str, *loads: int) -> list[float]:
    command = [program("tests/performance/load"), "share", daemon.unix, transport, *map(str, loads)]
    return [float(line) for line in subprocess.check_output(command, timeout=300).split()]


def compare(daemon: Daemon, transport: str, sizes: list[tuple[int, int]]) -> None:
    for few_rows, many_rows in sizes:
        (few_alone,) = rates(daemon, transport, 4, few_rows)
        (many_alone,) = rates(daemon, transport, 64, many_rows)
        few, many = rates(daemon, transport, 4, few_rows, 64, many_rows)
        print(
            f"4 calls of {few_rows} rows, 64 of {many_rows}: the second gets {many / few:.2f} "
            f"times the first's share. Of the second's rate alone, the first alone has "
            f"{few_alone / many_alone:.2f}, and both together {(few + many) / many_alone:.2f}",
            flush=True,
        )


def main() -> None:
    print("Stand-in device, in messages")
    with on_test_devices("a=paced") as daemon:
        compare(daemon, "message", ON_STAND_IN)
    device = quantctl_json("info")[0]["devices"][0]
    if device["is_gpu"]:
        print(f"{device['model']}, through CUDA IPC")
        with Daemon("--devices=0") as daemon:
            compare(daemon, "ipc", ON_GPU)


if __name__ == "__main__":
    main()
