"""The stages that start an engine on a stand-in for one GPU, to see what its kernels take."""

from safetensors.torch import load_file, save_file

from tests.loaders import models
from tests.loaders.gpus import GPUS
from tests.loaders.kernel_limits import LimitError
from tests.loaders.learn import Learner, merged
from tests.loaders.trial import INT4, MIXED, OTHER_WIDTHS, W4A4, Case, Trial, where
from tools.architectures.shrink import tiny_configs

# Hidden and inner sizes, on either side of each kernel's limits. "f16" is a model in that type.
SHAPES = {
    "llama": "256x512 256x576 320x576 320x512 256x544 288x512 256x528 256x520 256x96 f16",
    "qwen3_moe": "256x384 256x192 256x96 256x80 256x64 320x128 320x192 288x128 f16",
}


def save_shapes(model_type, folder):
    inner_size = "intermediate_size" if model_type == "llama" else "moe_intermediate_size"
    for form in SHAPES.get(model_type, "").split():
        settings = {"num_hidden_layers": 1}
        if form != "f16":
            settings |= zip(("hidden_size", inner_size), map(int, form.split("x")), strict=True)
        *_, config = tiny_configs(model_type, [settings])
        saved = models.save(model_type, config, folder / f"{model_type}+{form}")
        if form == "f16":
            file, described = saved / "model.safetensors", saved / "config.json"
            save_file({name: one.half() for name, one in load_file(file).items()}, file)
            described.write_text(described.read_text().replace("bfloat16", "float16"))


class GpuTrial(Trial):
    """Its loader is a `Server`. What loads has its activations for evidence."""

    def __init__(self, generation, *arguments):
        super().__init__(*arguments)
        self.generation, self.more_flags = generation, ("--gpu", GPUS[generation][0])

    def reference(self, **place):
        return self.loader.start(self.folder, **place)

    def places(self, ranks=1):
        return [place for place in super().places(ranks) if "draft" not in place]

    def _load(self, folder, _, places):
        try:
            return "loads", " ".join(self.loader.start(folder, **places[0]))
        except LimitError as error:
            return "raises", str(error)
        except Exception as error:
            return "raises", where(error, self.loader.name)


def _targets_of(trial):
    return [*trial.targets, *W4A4, *INT4, *OTHER_WIDTHS, *MIXED]


def learn_faults(trials, _):
    """Those that quantctl does not yet foresee. What odd sizes cause is for the general rules."""
    learners = [Learner(trial) for trial in trials if not models.has_odd_sizes(trial.folder)]
    for learner in learners:
        for target in _targets_of(learner.trial):
            learner.settle(Case(target), [target])
    return merged([fault for learner in learners for fault in learner.faults])


def with_faults(records, learned, generation):
    """A fault that another generation has too is listed once."""
    for model_type, faults in learned.items():
        for fault in faults or []:
            known = records[model_type].setdefault("kernel_faults", [])
            same = next((one for one in known if one | {"on": None} == fault | {"on": None}), None)
            if same is None:
                known.append(same := {"on": []} | fault)
            same["on"] = [one for one in GPUS if one in [*same["on"], generation]]
    return records


def check_shapes(trials, _):
    """A row for each case: what quantctl said of this GPU, and what the engine did."""
    rows = []
    for trial in trials:
        for target in _targets_of(trial):
            cases = {"unasked": Case(target, promised=False), "promised": Case(target)}
            if trial.places(ranks=2):
                cases["two ranks"] = Case(target, ranks=2)
            for kind, case in cases.items():
                outcome = trial.run(case)
                row = {"model": trial.folder.name, "kind": kind, "target": target}
                row |= {
                    "gpu": trial.generation,
                    "effect": outcome.effect,
                    "evidence": outcome.evidence,
                }
                if outcome.report:
                    said = outcome.report["loaders"][trial.loader.name]["gpus"][trial.generation]
                    row |= {"verdict": said["verdict"], "why": said.get("why", "")}
                    row["activations"] = " ".join(sorted(set(said.get("activations", {}).values())))
                rows.append(row)
    return rows
