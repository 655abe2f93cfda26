"""Runs on every host of a slice: sets up, works, reports to the bucket and releases the slice.

It starts before anything is installed, under the image's own Python (3.8 or later), so it uses
the standard library only. Its orders are in plan.json, in the folder where it runs.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

SAVE_SECONDS = 300  # Between SIGTERM and SIGKILL, for the trainer to write a checkpoint.
PEER_SECONDS = 600  # For the other hosts to end, before the slice goes regardless.
GCLOUD_SECONDS = 180
RELEASE_ROUNDS = 10
SET_UP_TRIES = 5


class Worker:
    def __init__(self, plan: dict[str, Any], host: str) -> None:
        self.plan = plan
        self.host = host
        self.log_file = Path("worker.log").open("a", buffering=1, encoding="utf-8")  # noqa: SIM115
        self.last_line = ""
        self.token = os.environ.get("HF_TOKEN", "")
        self.process: subprocess.Popen[bytes] | None = None
        self.stop_reason = ""
        self.kill_time = float("inf")
        self.next_sync = 0.0

    def main(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: self.stop("interrupted"))
        try:
            state = self.run_steps()
        except Exception as error:  # Whatever went wrong, the slice must not stay on the bill.
            self.log(f"{type(error).__name__}: {error}")
            state = "failed"
        try:
            self.finish(state)
        finally:
            self.release()

    def run_steps(self) -> str:
        self.sync()
        *commands, work = self.plan["steps"]
        set_up: list[Callable[[], bool]] = [self.read_token]
        set_up += (partial(self.run, command) for command in commands)
        succeeded = all(map(self.keep_trying, set_up)) and not self.stop_reason and self.run(work)
        return self.stop_reason or ("succeeded" if succeeded else "failed")

    def keep_trying(self, step: Callable[[], bool]) -> bool:
        """Set-up is mostly downloads, and one that fails on one host would end the whole job."""
        for tries in range(SET_UP_TRIES):
            if tries and not self.stop_reason:
                self.log("Trying again.")
                time.sleep(self.plan["poll_seconds"])
                self.sync()
            if not self.stop_reason and step():
                return True
        return False

    def read_token(self) -> bool:
        if not self.plan["read_token"]:
            return True
        token = self.gcloud(self.plan["read_token"])
        if token is not None:
            self.token = os.environ["HF_TOKEN"] = token.strip()
        return token is not None

    def run(self, step: list[str]) -> bool:
        self.log(f"$ {shlex.join(step)}")
        process = self.process = subprocess.Popen(
            step, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
        reader = threading.Thread(target=self.copy_to_log, args=[process.stdout], daemon=True)
        reader.start()
        while process.poll() is None:
            self.sync()
            if time.time() > self.kill_time:
                self.send(signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self.plan["poll_seconds"])
        reader.join(timeout=5)
        if process.returncode < 0:
            self.log(f"Ended by {signal.Signals(-process.returncode).name}.")
        return process.returncode == 0

    def sync(self) -> None:
        """Reports, and stops if the time is up, the user cancelled or another host gave up."""
        if time.time() > self.plan["deadline"]:
            self.stop("timed out")
        if self.stop_reason or time.time() < self.next_sync:
            return
        self.report("running")
        peers = set(self.read_states())
        if self.read(self.plan["verdict_url"]) or peers - {"running", "succeeded"}:
            self.stop("stopped")
        self.next_sync = time.time() + self.plan["poll_seconds"]

    def stop(self, reason: str) -> None:
        if not self.stop_reason:
            self.stop_reason = reason
            self.kill_time = time.time() + SAVE_SECONDS
            self.send(signal.SIGTERM)

    def send(self, number: int) -> None:
        if self.process and self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def finish(self, state: str) -> None:
        """Reports the end, and waits for the other hosts: one may still be writing the head."""
        give_up = time.time() + PEER_SECONDS
        reported = False
        while time.time() < give_up:
            reported = reported or self.report(state)
            if reported and sum(s != "running" for s in self.read_states()) >= self.plan["hosts"]:
                return
            time.sleep(self.plan["poll_seconds"])

    def release(self) -> None:
        for command in self.plan["release"]:
            for round_ in range(RELEASE_ROUNDS):
                # The gcloud of an older image has queued resources only in its alpha track.
                track = ["alpha"] if round_ % 2 else []
                if self.gcloud([command[0], *track, *command[1:]]) is not None:
                    break
                self.upload_log()
                time.sleep(self.plan["poll_seconds"])

    def report(self, state: str) -> bool:
        report = {"host": self.host, "state": state, "line": self.last_line, "time": time.time()}
        self.upload_log()
        return self.write(f"{self.host}.json", json.dumps(report) + "\n")

    def upload_log(self) -> None:
        self.write(f"{self.host}.log", Path("worker.log").read_text("utf-8", errors="replace"))

    def read_states(self) -> list[str]:
        reports = self.read(f"{self.plan['attempt_folder']}/*.json")
        return [json.loads(line)["state"] for line in reports.splitlines()]

    def read(self, url: str) -> str:
        return self.gcloud(["gcloud", "storage", "cat", url]) or ""

    def write(self, name: str, text: str) -> bool:
        url = f"{self.plan['attempt_folder']}/{name}"
        return self.gcloud(["gcloud", "storage", "cp", "-", url], text) is not None

    def gcloud(self, command: list[str], stdin: str = "") -> str | None:
        """What the command prints, or None if it fails."""
        try:
            done = subprocess.run(
                command, input=stdin.encode(), capture_output=True, timeout=GCLOUD_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self.log(str(error))
            return None
        if done.returncode == 0:
            return done.stdout.decode()
        complaint = done.stderr.decode(errors="replace").strip()
        if "matched no objects" in complaint or ("delete" in command and _is_missing(complaint)):
            return ""
        self.log(complaint)
        return None

    def copy_to_log(self, output: IO[bytes]) -> None:
        for line in output:
            with contextlib.suppress(OSError):  # On a full disk, keep the pipe from filling too.
                self.log(line.decode(errors="replace").rstrip())

    def log(self, line: str) -> None:
        if self.token:
            line = line.replace(self.token, "[HF_TOKEN]")
        self.last_line = line[-500:] or self.last_line
        self.log_file.write(line + "\n")


def _is_missing(complaint: str) -> bool:
    return "NOT_FOUND" in complaint or "was not found" in complaint


if __name__ == "__main__":
    with Path("worker.pid").open("a") as pid_file:
        # gcloud repeats an ssh command whose connection drops. Only the first copy may run.
        fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        pid_file.truncate(0)
        print(os.getpid(), file=pid_file, flush=True)
        Worker(json.loads(Path("plan.json").read_text()), host=sys.argv[1]).main()
