"""Stand-ins for a fleet's daemons, in this process. They answer GetInfo and Benchmark alone.

Nothing is computed: a card's times are drawn from a seeded model of noise.
"""

import contextlib
import dataclasses
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc

from quantd._wire import pb

# Each model's peak bandwidth, and its memory clock.
MODELS = {"Stand-in H100": (3.35e12, 2619), "Stand-in H200": (4.8e12, 3201)}
FORMATS = {"fp8-row": [], "mxfp8": ["rceil"], "nvfp4": ["amax"]}
KERNELS = ["memcpy", "fp8-row", "mxfp8:rceil", "nvfp4:amax"]
# The chart's nightly sweep.
NIGHTLY = ["--kernels=memcpy,fp8-row,mxfp8,nvfp4", "--shapes=large"]


@dataclasses.dataclass
class Noise:
    """Standard deviations, as shares of a time. The first two stay with a card from run to run."""

    card: float = 0.01
    kernel: float = 0.005
    row: float = 0.005
    sample: float = 0.01
    # The share of samples that something else holds up, by 10% to 100%.
    strays: float = 0.02


@dataclasses.dataclass
class Card:
    id: str
    model: str
    speed: float = 1
    # Further factors, by kernel.
    kernels: dict = dataclasses.field(default_factory=dict)
    other_processes: int = 0
    # In place of the fleet's.
    noise: Noise | None = None
    throttle_reasons: tuple = ()
    readings: dict = dataclasses.field(default_factory=dict)
    # It stalls after this many rows, until the call ends.
    rows_given: int | None = None


class Host:
    def __init__(self, fleet, name, cards):
        self.name, self.cards, self.driver, self._fleet = name, cards, "580.65", fleet
        self.start()

    def start(self):
        """On a new port each time, as a pod has a new address."""
        methods = {
            "GetInfo": grpc.unary_unary_rpc_method_handler(self._info),
            "Benchmark": grpc.unary_stream_rpc_method_handler(self._benchmark),
        }
        handler = grpc.method_handlers_generic_handler("quantd.v1.QuantService", methods)
        self._server = grpc.server(self._fleet.pool, [handler], options=[("grpc.so_reuseport", 0)])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def stop(self):
        self._server.stop(0).wait()

    def _info(self, _request, _context):
        info = pb.GetInfoResponse(version="0.3.0", host=self.name)
        for name, rules in FORMATS.items():
            info.formats.add(name=name, rules=rules)
        for card in self.cards:
            device = info.devices.add(id=card.id, model=card.model, driver=self.driver, is_gpu=True)
            device.peak_bytes_per_second = MODELS[card.model][0]
        return info.SerializeToString()

    def _benchmark(self, encoded, context):
        request = pb.BenchmarkRequest.FromString(encoded)
        (card,) = [card for card in self.cards if card.id == request.device]
        for index, case in enumerate(request.cases):
            if index == card.rows_given:
                ended = threading.Event()
                if context.add_callback(ended.set):
                    ended.wait(120)
                return
            yield self._fleet.row(card, case, request.samples).SerializeToString()


class Fleet:
    """Hosts of `cards` cards each. With several `models`, the hosts take them in turn."""

    def __init__(self, hosts, cards=8, models=1, noise=None, seed=0):
        self.noise, self.seed, self.night = noise or Noise(), seed, 0
        self.pool = ThreadPoolExecutor(16)
        self._ids = random.Random(seed)
        self.hosts = [
            Host(self, f"gpu{n:03}", [self.new_card(n % models) for _ in range(cards)])
            for n in range(hosts)
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            host.stop()
        self.pool.shutdown()

    def new_card(self, model=0):
        return Card(f"GPU-{uuid.UUID(int=self._ids.getrandbits(128))}", list(MODELS)[model])

    def flags(self, hosts=None):
        """For a sweep of the next night, whose rows and samples have noise of their own."""
        self.night += 1
        return [*NIGHTLY, "--server", ",".join(host.address for host in hosts or self.hosts)]

    def row(self, card, case, samples):
        noise, kernel = card.noise or self.noise, case.format or "memcpy"
        peak, clock = MODELS[card.model]
        size = int(case.rows * case.columns * (4, 3, 3.03, 2.56)[KERNELS.index(kernel)])
        limit = 2e-6 + size / (0.9 * peak)
        seconds = 1.04 * limit / card.speed / card.kernels.get(kernel, 1)
        key = f"{self.seed} {card.id}"
        seconds *= random.Random(key).lognormvariate(0, noise.card)
        seconds *= random.Random(f"{key} {kernel}").lognormvariate(0, noise.kernel)
        chance = random.Random(f"{key} {kernel} {case.rows} {case.columns} {self.night}")
        seconds *= chance.lognormvariate(0, noise.row)
        times = [seconds * chance.lognormvariate(0, noise.sample) for _ in range(samples)]
        readings = {
            "sm_clock_mhz": 1980,
            "max_sm_clock_mhz": 1980,
            "memory_clock_mhz": clock,
            "max_memory_clock_mhz": clock,
            "power_limit_watts": 700,
            "default_power_limit_watts": 700,
            "temperature_celsius": chance.randrange(45, 60),
            "corrected_ecc_errors": 0,
            "uncorrected_ecc_errors": 0,
            "link_width": 16,
            "max_link_width": 16,
        }
        return pb.BenchmarkResponse(
            seconds=[
                t * chance.uniform(1.1, 2) if chance.random() < noise.strays else t for t in times
            ],
            traffic_seconds=[limit] * samples,
            bytes=size,
            footprint_bytes=size,
            launches_per_sample=10,
            other_processes=card.other_processes,
            throttle_reasons=card.throttle_reasons,
            readings=readings | card.readings,
        )


@contextlib.contextmanager
def planted(fleet):
    """Makes one card 10% slow, one so on one kernel, and one go. Gives each one's due finding."""
    chance = random.Random(fleet.seed)
    hosts = chance.sample(fleet.hosts, 3)
    slow, on_one_kernel, gone = (chance.choice(host.cards) for host in hosts)
    slow.speed, on_one_kernel.kernels = 0.9, {chance.choice(KERNELS): 0.9}
    hosts[2].cards.remove(gone)
    yield {slow.id: "slow", on_one_kernel.id: "slow", gone.id: "missing"}
    slow.speed, on_one_kernel.kernels = 1, {}
    hosts[2].cards.append(gone)
