"""Finds the faults of a loader that quantctl's general rules do not foresee, and their cures.

quantctl must have been built with a record that has no faults yet. record.cc reads the result.
"""

from tests.loaders.trial import (
    BESIDE_W4A4,
    EIGHT_BITS,
    ENDS,
    FOUR_BITS,
    INT4,
    KV_CACHE,
    MIXED,
    W4A4,
    Case,
)


def _modules(groups, keys):
    return tuple(module for key in keys for modules in groups[key] for module in modules)


def _keys(groups):
    return sorted({key for keys in groups for key in keys})


class Learner:
    def __init__(self, trial):
        self.trial, self.faults, self._cures = trial, [], {}
        # For each target, a case that loads and its report.
        self._sound = {}

    def _note(self, targets, outcome, **conditions):
        fault = {"effect": outcome.effect, "evidence": outcome.evidence} | conditions
        self.faults += [fault | {"in": target} for target in targets]

    def _find_cure(self, case, outcome):
        """The groups to keep. Empty if keeping layers does not help."""
        groups = self.trial.groups(outcome.report)

        def keeping(keys):
            return self.trial.run(case.but(skip=case.skip + _modules(groups, keys)))

        earlier = self._cures.get(outcome.evidence)
        if earlier and set(earlier) <= groups.keys() and keeping(earlier).effect == "loads":
            return earlier
        if earlier == []:
            return []
        for keys in groups:
            if keeping([keys]).effect == "loads":
                return [keys]
        guilty = [keys for keys in groups if keeping(groups.keys() - {keys}).fails]
        return guilty if keeping(guilty).effect == "loads" else []

    def _learn_unasked(self, case, targets, **conditions):
        """What --for refuses may have another plan without it, and that has a verdict too."""
        outcome = self.trial.run(case.but(promised=False))
        if (
            outcome.fails
            and outcome.report["loaders"][self.trial.loader.name]["verdict"] == "loads"
        ):
            self._note(targets, outcome, **conditions)

    def settle(self, case, targets, **conditions):
        """The case with what must be kept, and its report. None if it cannot be made to load."""
        outcome = self.trial.run(case)
        if outcome.effect == "declined":
            self._learn_unasked(case, targets, **conditions)
        if not outcome.fails:
            return (case, outcome.report) if outcome.effect == "loads" else None
        cure = self._cures[outcome.evidence] = self._find_cure(case, outcome)
        if not cure:
            self._note(targets, outcome, **conditions)
            return None
        self._note(targets, outcome, keep=_keys(cure), **conditions)
        case = case.but(skip=case.skip + _modules(self.trial.groups(outcome.report), cure))
        return case, self.trial.run(case).report

    def _learn_skips(self, case, report, targets):
        outcome = self.trial.run(self.trial.skipping_some(case, report))
        if outcome.fails:
            groups = self.trial.groups(report)
            alone = {keys: case.but(skip=case.skip + sets[0]) for keys, sets in groups.items()}
            guilty = [keys for keys, one in alone.items() if self.trial.run(one).fails]
            self._note(targets, outcome, once_kept=_keys(guilty or groups))

    def _learn_ranks(self, case, targets):
        if self.trial.places(ranks=2):
            self.settle(case.but(ranks=2), targets, with_ranks=True)

    def learn(self):
        for target in self.trial.targets:
            if sound := self.settle(Case(target), [target]):
                self._sound[target] = sound
                self._learn_ranks(sound[0], [target])
        # Targets that name and store their tensors alike are tried by one of them.
        for family in (EIGHT_BITS, FOUR_BITS, ["fp8-block fp8"], ["nvfp4 modelopt"]):
            if sound := next(filter(None, map(self._sound.get, family)), None):
                self._learn_skips(*sound, family)
        self.learn_recipes()
        return self.faults

    def learn_recipes(self):
        for family in (*([target] for target in W4A4), INT4):
            if not (sound := self.settle(Case(family[0]), family)):
                continue
            self._learn_skips(*sound, family)
            self._learn_ranks(sound[0], family)
            alone = sound[0].but(target=family[0].replace("nvfp4-w4a4", "experts"))
            if family != INT4 and (outcome := self.trial.run(alone)).fails:
                others = [
                    key for key in _keys(self.trial.groups(sound[1])) if ".experts" not in key
                ]
                self._note(family, outcome, once_kept=others)
        for target in MIXED + KV_CACHE + BESIDE_W4A4:
            # quantctl does not know yet what its schemes need, so that is learned again here.
            sound = self.settle(Case(target), [target])
            if sound and target in MIXED:
                self._learn_ranks(sound[0], [target])

    def ends(self):
        """What it does with a quantized embedding and head. Empty if that cannot be told."""
        trial = self.trial
        if not trial.takes(ends=True) or trial.run(Case(INT4[0], promised=False)).effect != "loads":
            return {}
        effects = {one.split()[0]: trial.run(Case(one, promised=False)).effect for one in ENDS}
        return {role: effect for role, effect in effects.items() if effect != "declined"}

    def mixes(self):
        """Whether it takes NVFP4 and FP8 in one checkpoint."""
        four, eight = self._sound.get(FOUR_BITS[0]), self._sound.get(EIGHT_BITS[0])
        if not four or not eight:
            return False
        outcome = self.trial.run(self.trial.mixing(four[0], eight[0], four[1]))
        return outcome.effect == "loads" and any(
            row.get("format") == "nvfp4" for row in outcome.report["tensors"]
        )


def merged(faults):
    """Faults that differ only in their target become one."""
    alike = {}
    for fault in faults:
        rest = {key: value for key, value in fault.items() if key != "in"}
        targets = alike.setdefault(repr(rest), {"in": []} | rest)["in"]
        targets += [fault["in"]] * (fault["in"] not in targets)
    return list(alike.values())
