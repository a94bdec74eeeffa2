"""Real kills, races and full disks. Each runs in a process of its own, which forks to spare the imports.

python -m tests.support.mishaps kills|races|full_disks MODEL EARLIER FOLDER
"""

import collections
import gc
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import torch

import lmkiln
from lmkiln.pipeline import resources
from tests.support.artifacts import contents

REFUSED = 2


class Trial:
    """A compile over an earlier artifact, and the only two states that it may leave."""

    def __init__(self, model, earlier, output, **settings):
        self.model, self.earlier, self.output, self.settings = model, earlier, output, {"target": "onnx", **settings}
        for _ in range(2):  # the first pays for the imports
            self.reset()
            started = time.monotonic()
            self.compile()
            self.seconds = time.monotonic() - started
        self.states = {"earlier": contents(earlier), "new": contents(output)}

    def reset(self):
        shutil.rmtree(self.output, ignore_errors=True)
        gc.collect()  # a deleted file keeps its room on the disk while it is mapped
        shutil.copytree(self.earlier, self.output)

    def compile(self):
        lmkiln.compile(self.model, self.output, **self.settings)

    def start(self):
        if pid := os.fork():
            return pid
        status = 1
        try:
            self.compile()
            status = 0
        except lmkiln.UsageError as error:
            status = REFUSED if "Another compile" in str(error) else 1
        finally:
            os._exit(status)

    def state(self):
        [name] = (name for name, files in self.states.items() if files == contents(self.output))
        return name

    def require_recovery(self):
        self.compile()
        assert (self.state(), list(self.output.parent.iterdir())) == ("new", [self.output])


def kills(trial):
    chance = random.Random(0)
    for _ in range(10):
        trial.reset()
        pid = trial.start()
        time.sleep(chance.uniform(0, 1.3 * trial.seconds))
        os.kill(pid, signal.SIGKILL)
        assert _status(pid) in (0, -signal.SIGKILL)
        yield trial.state()


def races(trial):
    for lead in (0, 0.5, 1):
        trial.reset()
        first = trial.start()
        time.sleep(lead * trial.seconds)
        second = trial.start()
        statuses = sorted(map(_status, (first, second)))
        assert (statuses in ([0, 0], [0, REFUSED]), trial.state()) == (True, "new"), statuses
        yield "one refused" if REFUSED in statuses else "in turn"


def full_disks(trial):
    """The disk fills after the compile has found room on it, at a later file each time."""
    resources.require_disk, ballast = lambda needed, output: None, trial.output.with_name("ballast")
    for room in (0, 8, 64, 256, 512, 768):
        trial.reset()
        ballast.write_bytes(bytes(shutil.disk_usage(trial.output).free - 1024 * room))
        try:
            trial.compile()
        except lmkiln.UsageError as error:
            yield "refused" if "No space left on device" in str(error) and trial.state() == "earlier" else str(error)
        else:
            yield trial.state()
        ballast.unlink()


def _status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    mishap, (model, earlier, folder) = globals()[sys.argv[1]], map(Path, sys.argv[2:])
    output, outcomes = folder / "artifact", collections.Counter()
    calibrating = {"quant": "smoothquant", "calib_samples": 1, "calib_seqlen": 64, "session_len": 32, "kv_bits": 16}
    for source, settings in ((model, calibrating), (output, {"tp": 2, "kv_bits": 16})):
        trial = Trial(source, earlier, output, **settings)
        outcomes.update(mishap(trial))
        trial.require_recovery()
    print(dict(outcomes))
