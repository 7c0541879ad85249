"""A container as a process: the manifest's own command and variables, with its paths and ports mapped."""

import base64
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime

import httpx
import psutil

from tests.support.cluster.control_plane import CORE

_SHIFTS = {"Mi": 20, "Gi": 30}


class Container:
    def __init__(self, pod, manifest):
        self.pod, self.manifest, self.name = pod, manifest, manifest["name"]
        # (time, text) for each line of output.
        self.lines = []
        self.is_ready, self._is_out_of_memory = False, False
        self._variables = {}
        for source in manifest.get("envFrom", ()):
            self._variables |= self._secret(source["secretRef"])
        self._variables |= dict(filter(None, map(self._variable, manifest.get("env", ()))))
        self._process = None

    def start(self, script):
        """`script` is Python that runs in place of the command, for a test that needs no model."""
        command = [sys.executable, "-c", script] if script else self._as_run(self.manifest.get("command", ()))
        self._process = subprocess.Popen(
            command + self._as_run(self.manifest.get("args", ())),
            env=self.environment,
            cwd=self.pod.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def look(self):
        """Its state, once its memory limit is enforced and its probe tried."""
        if self._process.poll() is not None:
            self._reader.join(5)
            code = (
                128 - self._process.returncode if self._process.returncode < 0 else self._process.returncode
            )
            self.is_ready, reason = (
                False,
                "OOMKilled" if self._is_out_of_memory else "Error" if code else "Completed",
            )
            return {"terminated": {"exitCode": code, "reason": reason}}
        if limit := self.manifest.get("resources", {}).get("limits", {}).get("memory"):
            with suppress(psutil.Error):
                if (
                    psutil.Process(self._process.pid).memory_info().rss
                    > int(limit[:-2]) << _SHIFTS[limit[-2:]]
                ):
                    self._is_out_of_memory = True
                    self._process.kill()
        self.is_ready = self.is_ready or self._passes(self.manifest.get("readinessProbe"))
        return {"running": {}}

    def signal(self, number):
        """To all of its processes."""
        with suppress(psutil.Error):
            if self._process and self._process.poll() is None:
                main = psutil.Process(self._process.pid)
                for process in (main, *main.children(recursive=True)):
                    with suppress(psutil.Error):
                        process.send_signal(number)

    def stop(self):
        self.signal(signal.SIGKILL)
        if self._process:
            self._process.wait()

    @property
    def environment(self):
        return self.pod.environment | self._variables

    @property
    def exit_status(self):
        return self._process and self._process.poll()

    @property
    def output(self):
        return "".join(text for _, text in self.lines)

    def _passes(self, probe):
        if probe is None:
            return True
        if "exec" in probe:
            command = [self.pod.mapped(part) for part in probe["exec"]["command"]]
            # Python takes long to start, so this is spared while nothing listens.
            with suppress(psutil.Error):
                if psutil.Process(self._process.pid).net_connections("tcp4"):
                    return (
                        subprocess.run(command, env=self.pod.environment, capture_output=True).returncode == 0
                    )
            return False
        url = self.pod.mapped("http://127.0.0.1:{port}{path}".format(**probe["httpGet"]))
        with suppress(httpx.TransportError):
            return self.pod.http.get(url).is_success
        return False

    def _read(self):
        with self._process.stdout as output, (self.pod.folder / f"{self.name}.log").open("wb", 0) as copy:
            for line in output:
                copy.write(line)
                self.lines.append((datetime.now(UTC), line.decode(errors="replace")))

    def _as_run(self, parts):
        return [self.pod.mapped(_expanded(part, self._variables)) for part in parts]

    def _variable(self, variable):
        if "valueFrom" not in variable:
            return variable["name"], self.pod.mapped(_expanded(variable.get("value", ""), {}))
        if field := variable["valueFrom"].get("fieldRef"):
            return variable["name"], self.pod.manifest["metadata"][
                field["fieldPath"].removeprefix("metadata.")
            ]
        reference = variable["valueFrom"]["secretKeyRef"]
        value = self._secret(reference).get(reference["key"])
        assert value or reference.get("optional"), reference
        return value and (variable["name"], value)

    def _secret(self, reference):
        answer = self.pod.plane.http.get(f"{CORE}/secrets/{reference['name']}")
        assert answer.is_success or reference.get("optional"), reference
        return {key: base64.b64decode(value).decode() for key, value in answer.json().get("data", {}).items()}


def _expanded(text, variables):
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text
    )
