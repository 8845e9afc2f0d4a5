"""A state machine over the guard: settings, releases, kills, outside writers and second users, on coupled files."""

from collections import defaultdict
from contextlib import suppress

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from autotune.errors import AutotuneError
from autotune.hardware import discovery
from autotune.hardware.guard import record
from autotune.hardware.guard.leftovers import leftovers
from autotune.hardware.guard.locks import Busy
from autotune.hardware.guard.policy import Policy
from autotune.hardware.guard.server import Server
from autotune.hardware.inventory import Inventory, Scope
from autotune.hardware.knobs import SPECS, KnobRefusedError
from tests.fakes import kernel as k

CHOICES = {
    "gpu_clock_mhz": [900, 1500],
    "gpu_cap_w": [150, 250, 450],
    "cpu_boost": ["off", "on"],
    "cpu_governor": ["performance", "powersave"],
    "cpu_epp": ["performance", "power"],
    "cpu_freq_mhz": [1200, 2400, 3000],
}
KNOB_OF = {
    k.LOCK: "gpu_clock_mhz",
    k.CAP: "gpu_cap_w",
    k.PERSISTENCE: "gpu_persistence_mode",
    k.NO_TURBO: "cpu_boost",
    k.GOVERNOR: "cpu_governor",
    k.PREFERENCE: "cpu_epp",
    k.CEILING: "cpu_freq_mhz",
    k.FLOOR: "cpu_freq_mhz",
}
OUTSIDE = [  # the numbers are none that a guard writes
    *(("GPU-a", k.CAP, 333_000), ("GPU-b", k.CAP, 177_000), (k.SWITCH, k.NO_TURBO, 0), (k.SWITCH, k.NO_TURBO, 1)),
    *(("policy0", k.CEILING, 2100000), ("policy0", k.FLOOR, 900000), ("policy0", k.PREFERENCE, "balance_performance")),
    *(("policy0", k.CEILING, 2700000), ("policy0", k.FLOOR, 2200000)),
    *(("policy0", k.GOVERNOR, "performance"), ("policy0", k.GOVERNOR, "powersave")),
]
USER = 1000

starts = st.builds(
    k.Start,
    caps_w=st.sampled_from([(500, 500), (500, 200), (300, 400)]),
    persistence=st.sampled_from([1, 0]),
    no_turbo=st.sampled_from([0, 0, 1]),
    governor=st.sampled_from(["powersave", "performance"]),
    first_ceiling_khz=st.sampled_from([3300000, 2400000, 2000000]),
    floor_khz=st.sampled_from([800000, 2600000]),
    remembers_preference=st.booleans(),
    limits=st.sampled_from(["at once", "later", "strictly"]),
)
drawn_settings = st.tuples(*(st.sampled_from([None, None, *values]) for values in CHOICES.values())).map(
    lambda values: {name: value for name, value in zip(CHOICES, values, strict=True) if value}
)
users = st.sampled_from(["root", "root again", "user"])
moments = st.integers(0, 12)


class Process(record.Record):
    """The record of one process, whose locks end with it."""

    def __init__(self, top, uid):
        super().__init__(top / str(uid), uid)
        self._made = []

    def locks(self, holder):
        self._made.append(super().locks(holder))
        return self._made[-1]

    def end(self):
        for made in self._made:
            made.release_all()


class Host(RuleBasedStateMachine):
    """`twin` is the same machine without autotune: it gets only the outside writes."""

    def __init__(self, top, switch_to):
        super().__init__()
        self.top, self.switch_to, self.kernel = top, switch_to, None
        self.guards, self.told, self.accounts = {}, [], set()
        self.written_outside, self.was_killed_at_work = False, False

    @initialize(start=starts, elevates=st.booleans())
    def boot(self, start, elevates):
        """The site's users either go through the elevated guard, or may write the settings themselves."""
        self.elevates = elevates
        self.kernel, self.twin = k.Kernel(start), k.Kernel(start)
        self.switch_to(self.kernel)
        self.owners_values = defaultdict(set)
        self._note_owners_values()

    def _note_owners_values(self):
        for file, value in self.twin.snapshot().items():
            self.owners_values[file].add(value)

    def _is_elevated(self, user):
        return self.elevates and user == "user"

    def _process(self, user):
        return Process(self.top, USER if user == "user" and not self.elevates else 0)

    def _start(self, user):
        process = self._process(user)
        self.accounts.add(process.uid)
        self.guards[user] = Server(process, Policy(hold=True) if self._is_elevated(user) else None), process

    def _ask(self, user, **request):
        answer = self.guards[user][0].answer(request)
        self._hear(answer)
        return answer

    def _hear(self, answer):
        self.told += [*answer.get("warnings", []), *answer.get("failures", [])]

    def _set(self, user, setting, by_gpu=None):
        """Returns whether the setting is in force."""
        try:
            if user not in self.guards:
                self._start(user)
                self._ask(user, op="open", holder=user, scope={}, lease_s=10)
            self._ask(user, op="claim", knobs=[*setting, *(name for own in (by_gpu or {}).values() for name in own)])
            self._ask(user, op="set_each_gpu" if by_gpu else "set", setting=setting, by_gpu=by_gpu)
        except Busy:
            return False
        except AutotuneError as error:
            has_cause = self.written_outside or self.kernel.jammed or isinstance(error, KnobRefusedError)
            assert has_cause, error
            return False
        if not (self.kernel.jammed or by_gpu):
            self._check_in_force(user, setting)
        return True

    def _close(self, user):
        self._hear(vars(self.guards[user][0].close()))
        self._kill(user)

    def _kill(self, user):
        server, process = self.guards.pop(user)
        self._hear(vars(server._leases.undone) if server._leases else {})  # as its errors have told the tuner
        process.end()
        self.kernel.sleep(0)

    def _restore(self, user):
        process = self._process(user)
        try:
            self._hear(Server(process).answer({"op": "restore", "job": None}))
        finally:
            process.end()

    def _killed_during(self, writes, action, user=None):
        self.kernel.writes_left = writes
        try:
            action()
        except k.Killed:
            self.was_killed_at_work = True
        self.kernel.writes_left = None
        self.kernel.sleep(0)
        if user in self.guards:
            self._kill(user)

    @rule(user=users, setting=drawn_settings)
    def set(self, user, setting):
        self._set(user, setting)

    @rule(user=users, setting=drawn_settings, caps_w=st.tuples(*[st.sampled_from([150, 250, 290])] * 2))
    def set_each_gpu(self, user, setting, caps_w):
        by_gpu = {gpu: {"gpu_cap_w": cap_w} for gpu, cap_w in zip(k.GPUS, caps_w, strict=True)}
        if self._set(user, setting, by_gpu) and not (self.kernel.jammed or self.written_outside):
            shown, owners = self.kernel.snapshot(), self.twin.snapshot()
            assert all(shown[gpu, k.CAP] == min(1000 * by_gpu[gpu]["gpu_cap_w"], owners[gpu, k.CAP]) for gpu in k.GPUS)

    @precondition(lambda self: self.guards)
    @rule(setting=drawn_settings)
    def set_again(self, setting):
        self.set(next(iter(self.guards)), setting)

    @rule(user=users, setting=drawn_settings)
    def apply(self, user, setting):
        if self._set(user, setting):
            before = self.kernel.snapshot()
            self._ask(user, op="hold")
            self._close(user)
            after = self.kernel.snapshot()
            assert all(after[file] == value for file, value in before.items() if file[1] != k.PERSISTENCE)
            assert all(after[gpu, k.PERSISTENCE] for gpu in k.GPUS if after[gpu, k.LOCK] and "gpu_clock_mhz" in setting)
        else:
            self._close(user)

    @precondition(lambda self: self.guards)
    @rule(how=st.sampled_from(["close", "lapse", "kill"]))
    def end(self, how):
        user = next(iter(self.guards))
        {"close": self._close, "kill": self._kill, "lapse": lambda _: self.guards[user][0].lapse()}[how](user)

    @rule(user=users, setting=drawn_settings, writes=moments)
    def kill_while_setting(self, user, setting, writes):
        self._killed_during(writes, lambda: self._set(user, setting), user)

    @rule(user=users, writes=moments)
    def kill_while_restoring(self, user, writes):
        self._killed_during(writes, lambda: (self._close if user in self.guards else self._restore)(user), user)

    @rule(user=users)
    def restore(self, user):
        self._restore(user)

    @rule(write=st.sampled_from(OUTSIDE))
    def write_outside(self, write):
        device, name, value = write
        with suppress(OSError):
            if (device, name) not in self.kernel.jammed:
                self.kernel.put(*write)
                self.kernel.sleep(0)
                self.written_outside = True
                self.owners_values[device, name].add(value)
                self.twin.put(*write)
                self._note_owners_values()

    @rule()
    def jam(self):
        """From now on one GPU takes caps and ignores them."""
        self.kernel.jammed.add(("GPU-a", k.CAP))

    def _check_in_force(self, user, setting):
        shown, owners = self.kernel.snapshot(), self.twin.snapshot()
        caps_w = [owners[gpu, k.CAP] / 1000 for gpu in k.GPUS]
        if (cap_w := setting.get("gpu_cap_w")) and not (self.written_outside and self.was_killed_at_work):
            allowed = [[min(cap_w, own) for own in caps_w]]
            if cap_w > max(caps_w) and not self._is_elevated(user):  # so the user has named it
                allowed.append([cap_w, cap_w])
            assert [shown[gpu, k.CAP] / 1000 for gpu in k.GPUS] in allowed
        if self.written_outside:
            return
        if mhz := setting.get("cpu_freq_mhz"):
            found_khz = [owners[policy, k.CEILING] for policy in k.POLICIES]
            for policy, own_khz in zip(k.POLICIES, found_khz, strict=True):
                assert shown[policy, k.CEILING] <= 1000 * mhz
                is_named = 1000 * mhz > max(found_khz) or shown[k.SWITCH, k.NO_TURBO] < owners[k.SWITCH, k.NO_TURBO]
                assert is_named or shown[policy, k.CEILING] <= own_khz
        for name in (k.GOVERNOR, k.PREFERENCE):
            assert all(setting.get(KNOB_OF[name], shown[p, name]) == shown[p, name] for p in k.POLICIES)
        if self._is_elevated(user) and setting.get("cpu_boost") == "on":
            assert shown[k.SWITCH, k.NO_TURBO] >= owners[k.SWITCH, k.NO_TURBO]

    def _wrong_files(self):
        """An outside write that a guard cannot tell from its own may give way to what the owner had before."""
        shown, owners = self.kernel.snapshot(), self.twin.snapshot()
        for file, value in shown.items():
            is_exact = not self.written_outside or (file[1] == k.CAP and not self.was_killed_at_work)
            earlier = self.owners_values[file]
            if file[1] == k.CEILING and shown[k.SWITCH, k.NO_TURBO]:
                earlier = {min(khz, k.BASE_KHZ) for khz in earlier}
            if value not in ([owners[file]] if is_exact else earlier):
                yield file

    def _unreported(self, lines):
        """The wrong files that no line names, neither by their own knob nor by the one that moves it."""
        movers = {spec.moves: name for name, spec in SPECS.items()}
        names = {file: (KNOB_OF[file[1]], movers.get(KNOB_OF[file[1]], "none")) for file in self._wrong_files()}
        return [file for file, own in names.items() if not any(line.startswith(own) for line in lines)]

    def teardown(self):
        if not self.kernel:
            return
        try:
            self._check_the_end()
        finally:
            for _, process in self.guards.values():
                process.end()
            for uid in (0, USER):
                for entry in (journal := record.Record(self.top / str(uid), uid).journal).entries():
                    journal.drop(entry)

    def _check_the_end(self):
        for user in list(self.guards):
            self._close(user)
        given_up = [line for line in self.told if "someone else" in line]
        bystander = record.Record(self.top / "2000", 2000)
        on_record = leftovers(bystander, lambda: discovery.discover(Scope()))
        if self.written_outside:  # a user's entry that its device contradicts is shown only to that user
            on_record += leftovers(record.Record(self.top / str(USER), USER), lambda: discovery.discover(Scope()))
        assert not self._unreported([*given_up, *(left.text for left in on_record)])
        for jammed in [self.kernel.jammed, set()] if self.kernel.jammed else [set()]:
            self.kernel.jammed, self.told = jammed, []
            self._restore("user")
            self._restore("root")
            given_up += [line for line in self.told if "someone else" in line]
            assert not self._unreported([*given_up, *self.told])
        if self.written_outside and not self.kernel.start.no_turbo:  # turbo may still hide a ceiling of ours
            self.write_outside((k.SWITCH, k.NO_TURBO, 0))
            assert not self._unreported([*given_up, *self.told])
        if not self.written_outside:
            assert not list(self._wrong_files())
            assert len(self.accounts) > 1 or not [*given_up, *self.told]
            assert not leftovers(bystander, Inventory)
            if not self.twin.asked[k.SWITCH, k.NO_TURBO]:  # with turbo found off, what was asked for cannot be read
                assert all(self.kernel.asked[f] == asked for f, asked in self.twin.asked.items() if f[1] == k.CEILING)
