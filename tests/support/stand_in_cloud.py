"""A test's handle on the stand-in cloud: it sets the scene, plays Google, and looks inside."""

import json
import shlex
import shutil
import sys
import time
from pathlib import Path

from tests.support.stand_in_gcloud import GROUP, QUEUED, TPU_VM, Cloud

QUOTA_ERROR = (
    "RESOURCE_EXHAUSTED: Quota limit 'TPUV6EPreemptiblePerProjectPerZoneForTPUAPI' has been "
    "exceeded. Limit: 0 in zone us-east5-b."
)

_TOOLS = "bash cat cp flock gzip mkdir nohup setsid sh sleep tar touch true".split()  # noqa: SIM905

_GCLOUD = """\
#!{python} -I
import sys
sys.path.insert(0, {folder!r})
from stand_in_gcloud import main
main()
"""

# It installs nothing. The environment's Python is whatever the test left in `venv-python`.
_UV = """\
#!/bin/sh
if [ "$1" = venv ]; then mkdir -p venv/bin && cp "$STAND_IN_CLOUD/venv-python" venv/bin/python; fi
"""

# A trainer that does as the test says: `orders/HOST` or `orders/all` holds shell commands.
_PUPPET = """\
#!/bin/bash
trap 'echo saved a checkpoint; exit 143' TERM
echo "training with SPECFORMER_DISTRIBUTED=$SPECFORMER_DISTRIBUTED"
touch "$HOME/training"
until orders=$(cat "$STAND_IN_CLOUD/orders/${HOSTNAME##*-}" "$STAND_IN_CLOUD/orders/all" 2>&-)
      [ -n "$orders" ]; do sleep 0.1; done 2>&-
eval "$orders"
"""


def wait_until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "The wait was in vain."
        time.sleep(0.03)
    return result


class StandInCloud(Cloud):
    def __init__(self, root):
        super().__init__(root)
        for folder in ("bin", "buckets/bucket", "hosts", "orders", "secrets"):
            (self.root / folder).mkdir(parents=True)
        (self.root / "faults.json").write_text("[]")
        (self.root / "calls.jsonl").touch()
        self.grant("roles/editor")
        folder = str(Path(__file__).parent)
        self.write_program("bin/gcloud", _GCLOUD.format(python=sys.executable, folder=folder))
        self.write_program("bin/python3", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -IS "$@"')
        self.write_program("bin/uv", _UV)
        self.write_program("bin/curl", "#!/bin/sh\necho There is no network here.; exit 6")
        self.write_program("venv-python", _PUPPET)
        for tool in _TOOLS:
            (self.root / "bin" / tool).symlink_to(shutil.which(tool))
        # This PATH has no other folder, so that nothing can fall through to a real gcloud.
        self.environment = {"PATH": str(self.root / "bin"), "STAND_IN_CLOUD": str(self.root)}
        (self.root / "environment.json").write_text(json.dumps(self.environment))

    def write_program(self, name, text):
        (self.root / name).write_text(text)
        (self.root / name).chmod(0o755)

    def grant(self, role, **more):
        members = ["serviceAccount:42-compute@developer.gserviceaccount.com"]
        policy = {"bindings": [{"role": role, "members": members, **more}]}
        (self.root / "policy.json").write_text(json.dumps(policy))

    def fail(self, command, message, *, times=-1, on_host=False):
        """Makes commands that contain `command` fail, on the user's machine or on the hosts."""
        file = self.root / "faults.json"
        fault = {"command": command, "message": message, "times": times, "on_host": on_host}
        with self.lock():
            file.write_text(json.dumps([*json.loads(file.read_text()), fault]))

    def order(self, script, worker="all"):
        """Has the trainer on one worker (w0, w1...), or on all, run `script` and end."""
        self.put(self.root / "orders" / worker, f"{script}\n".encode())

    def run_out_of_capacity(self):
        (self.root / "no-capacity").touch()

    def add_vm(self, name, hosts, kind=TPU_VM):
        self.store(kind, name, {"hosts": [f"{name}-w{index}" for index in range(hosts)]})
        self.set_phase(kind, name, "running")

    def resources(self):
        return sorted((path.parent.name, path.name) for path in self.root.glob("resources/*/*"))

    def slices(self):
        return [pair for pair in self.resources() if pair[0] in (QUEUED, GROUP, "instances")]

    def calls(self, *, on_host=False):
        with self.lock():
            lines = (self.root / "calls.jsonl").read_text().splitlines()
        return [call["command"] for call in map(json.loads, lines) if bool(call["host"]) == on_host]

    def wait_for_training(self, kind, name):
        for host in self.load(kind, name)["hosts"]:
            wait_until((self.root / "hosts" / host / "training").exists)

    def preempt(self, kind, name, *, notice):
        resource = self.load(kind, name)
        if notice:
            script = resource["scripts"]["shutdown-script"]
            for shell in [self.start_shell(host, script) for host in resource["hosts"]]:
                shell.wait()
        with self.lock():
            for host in resource["hosts"]:
                self.power_off(host)
            if self.path(kind, name).exists():
                self.set_phase(kind, name, "lost")

    def close(self):
        for home in (self.root / "hosts").iterdir():
            self.power_off(home.name)
