"""Greenroom as a user runs it: the real command, in a home of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SMALL_BUDGETS = {"stress_requests": 2, "sweep_clients": [1, 2], "sweep_requests": 2, "samples": 20}
# Random weights write nothing that is healthy.
FOR_RANDOM_WEIGHTS = SMALL_BUDGETS | {"gates": {"health": False}}


_KEEP_SERVER = """
import sys
from greenroom.cli.hosting.embedded import embedded_server
with embedded_server() as url:
    print(url, flush=True)
    sys.stdin.read()
"""


_REAP = """
from greenroom.cli.hosting.connection import prefect_api
with prefect_api():
    from greenroom.flows.reap import reap
    reap()
"""


def eventually(condition, seconds=180, awaited="the condition"):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"gave up waiting for {awaited}"
        time.sleep(0.2)
    return value


class Platform:
    def __init__(self, folder, command=(sys.executable, "-m", "greenroom"), **environment):
        self.folder, self.command = Path(folder), command
        self.home, self.shared_memory = self.folder / "home", self.folder / "shm"
        self.shared_memory.mkdir(parents=True)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PREFECT_", "GREENROOM_"))
        }
        self.environment |= {
            "AWS_EC2_METADATA_DISABLED": "true",
            "DO_NOT_TRACK": "1",
            "GREENROOM_HOME": str(self.home),
            "KUBECONFIG": str(self.folder / "kubeconfig"),
            "PREFECT_HOME": str(self.folder / "prefect"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            **environment,
        }

    def start(self, *arguments, command=None, **options):
        """In a process group of its own, as a shell would start it."""
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
        return subprocess.Popen(
            [*(command or self.command), *map(str, arguments)],
            cwd=self.folder,
            env=self.environment,
            text=True,
            start_new_session=True,
            **defaults | options,
        )

    def run(self, *arguments, status=0, typed=None):
        process = self.start(*arguments)
        stdout, stderr = process.communicate(typed, timeout=900)
        assert process.returncode == status, f"{arguments} gave {process.returncode}:\n{stdout}\n{stderr}"
        assert "Traceback" not in stderr or "--verbose" in arguments, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)

    def configure(self, **sections):
        file = self.folder / "platform.json"
        file.write_text(json.dumps(sections))
        return self.json("configure", "-f", file)

    def configure_small(self, judge, **target):
        self.configure(**self.small_sections(judge, **target))

    def small_sections(self, judge, **target):
        return {
            "evaluation": FOR_RANDOM_WEIGHTS | {"judge": str(judge)},
            "target": {"shared_memory": str(self.shared_memory), **target},
        }

    @contextmanager
    def one_server(self):
        """Keeps the embedded Prefect server between commands, as any running command would. Yields its URL."""
        environment = self.environment | {"PREFECT_HOME": str(self.home / "prefect")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [sys.executable, "-c", _KEEP_SERVER], cwd=self.folder, env=environment, **pipes
        ) as user:
            yield user.stdout.readline().strip()

    def reap(self):
        flow = self.start(command=[sys.executable, "-c", _REAP])
        _, stderr = flow.communicate(timeout=300)
        assert flow.returncode == 0, stderr

    def registry(self):
        from greenroom.storage.registry.database import Database
        from greenroom.storage.registry.registry import Registry

        return Registry(Database(f"sqlite:///{self.home / 'registry.db'}"))

    def processes(self, containing=""):
        """Everything that runs for this home: it was all started by our commands, and has their environment."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("GREENROOM_HOME") == str(self.home)
                if is_ours and process.pid != os.getpid() and containing in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def leftovers(self, submission_id):
        """Processes, shared memory and run files that carry the id."""
        folders = (self.shared_memory, self.home / "scratch", self.home / "run")
        files = [path for folder in folders for path in folder.glob(f"*{submission_id}*")]
        return [process.cmdline() for process in self.processes(f"/{submission_id}/")] + files

    def strays(self):
        """Whatever is there that is not a deployed submission's service, or whole in the store."""
        deployed = {record.submission_id for record in self.registry().records("deployed")}
        lent = {child for up in self.processes("greenroom up") for child in up.children()}
        lent &= set(self.processes("judging.worker"))
        commands = [" ".join(process.cmdline()) for process in self.processes() if process not in lent]
        allowed = ("hosting.server", "embedded_server", *(f"/{name}/service.json" for name in deployed))
        store = self.home / "store"
        return [
            *(command for command in commands if not any(part in command for part in allowed)),
            *self.shared_memory.iterdir(),
            *(self.home / "scratch").glob("*"),
            *(folder for folder in (self.home / "run").glob("*") if folder.name not in deployed),
            *store.rglob("*.partial"),
            *(folder for folder in store.glob("artifacts/*") if not (folder / "greenroom.json").exists()),
        ]

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
