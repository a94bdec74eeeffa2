"""A worker: a rank other than 0. It runs the steps that rank 0 sends, and ends when rank 0 does."""

import contextlib
import ipaddress
import logging
import os
import queue
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from lmkiln.artifacts.reader import Artifact, is_artifact
from lmkiln.errors import CheckError, Error, UsageError
from lmkiln.plugins.distributed import communicator
from lmkiln.plugins.distributed.communicator import Communicator, LostContactError, dist
from lmkiln.plugins.distributed.torchrun import PORT_KEY, TorchrunEnv
from lmkiln.runtime.distributed.rpc import Connection, Message
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.executors.batch import Batch
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.registry import open_executor, unsupported_reason
from lmkiln.runtime.signals import on_stop_signals

_HEAD_START = 2  # seconds that the rank at fault gets to report first


def run_worker(env: TorchrunEnv, folder: Path) -> NoReturn:
    """Runs a worker under torchrun. `folder` is this machine's copy of the artifact."""
    store = env.open_store(communicator.LOAD_LIMIT)
    try:
        port = int(store.get(PORT_KEY))
    except RuntimeError as error:
        raise CheckError(f"Rank {env.rank} has not heard from rank 0: {error}") from error
    _Worker(env, port, [folder]).run(lambda: store)
    raise SystemExit(0)


class _Worker:
    def __init__(self, env: TorchrunEnv, port: int, folders: list[Path]) -> None:
        self._launch, self._folders = env, folders
        self._models: dict[int, Executor] = {}
        self._pages: dict[int, dict[int, list[int]]] = {}  # of each model's running sequences, by slot
        self._commands: queue.SimpleQueue[tuple[Message, dict[str, Tensor]]] = queue.SimpleQueue()
        try:
            self._connection = Connection(
                socket.create_connection((env.master, port), communicator.STEP_LIMIT), communicator.LOAD_LIMIT
            )
            self._connection.send({"rank": env.rank})
        except OSError as error:
            raise CheckError(f"Rank {env.rank} cannot reach rank 0 at {env.master}:{port}: {error}.") from error
        self._listener = threading.Thread(target=self._listen, name="lmkiln-orders", daemon=True)
        self._listener.start()

    def run(self, open_store: Callable[[], Any]) -> None:
        logging.getLogger("lmkiln").setLevel(logging.ERROR)  # rank 0 gives the same warnings
        try:
            # torchrun and service managers signal every rank, and rank 0 needs the others while it drains.
            with on_stop_signals(lambda: None):
                self._work(self._join(open_store()))
        except Exception as error:
            if LostContactError.explains(error):
                time.sleep(_HEAD_START)
            text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            with contextlib.suppress(OSError):
                usage = isinstance(error, UsageError | torch.OutOfMemoryError)
                self._connection.send({"error": text, "usage": usage, "traceback": traceback.format_exc()})
            self._listener.join()  # rank 0's answer ends this process
            raise
        self._connection.close()

    def _join(self, store: Any) -> Communicator:
        env, leaders_address = self._launch, self._commands.get()[0]["address"]
        if torch.cuda.is_available():
            torch.cuda.set_device(env.local_rank % torch.cuda.device_count())
        # A rank on rank 0's machine may have come by loopback, which other machines cannot use.
        address = (
            leaders_address if ipaddress.ip_address(self._connection.address).is_loopback else self._connection.address
        )
        return Communicator(store, env.rank, env.size, env.local_rank, address)

    def _work(self, group: Communicator) -> None:
        while (command := self._commands.get())[0]["command"] != "stop":
            self._handle(*command, group)
        while self._models:
            self._models.popitem()[1].close()
        group.abort()
        group.release()

    def _handle(self, message: Message, tensors: dict[str, Tensor], group: Communicator) -> None:
        number = message["model"]
        match message["command"]:
            case "load":
                self._connection.timeout = communicator.LOAD_LIMIT
                self._models[number], self._pages[number] = self._load(message, group), {}
                group.exchange(self._models[number].plan.probe_rows)
                self._connection.timeout = (
                    communicator.STEP_LIMIT
                )  # rank 0 also runs the user's code, which may keep it busy
            case "step":
                model, count = self._models[number], message["prev_token_ids"]
                blank = None if count is None else torch.empty(count, dtype=torch.int64, device=model.device)
                prev_token_ids = None if blank is None else group.broadcast(blank)
                batch = Batch.from_message(message["seqs"], tensors, prev_token_ids, self._pages[number])
                model.forward(replace(batch, drafting=message["drafting"]))
            case "hold_adapter":
                self._models[number].hold_adapter(message["slot"], tensors)
            case "after_probes":
                self._models[number].after_probes()
            case "unload":
                self._models.pop(number).close()
                del self._pages[number]

    def _load(self, message: Message, group: Communicator) -> Executor:
        folders = list(dict.fromkeys([*self._folders, Path(message["folder"])]))
        copies = (Artifact(folder) for folder in folders if is_artifact(folder))
        if (artifact := next((copy for copy in copies if copy.digest == message["digest"]), None)) is None:
            places = " or ".join(map(str, folders))
            raise UsageError(f"{socket.gethostname()} has no copy of rank 0's artifact at {places}.")
        [entry] = (entry for entry in artifact.manifest.plans if str(entry.key) == message["plan"])
        if reason := unsupported_reason(entry):
            raise UsageError(f"{entry.key} cannot run on {socket.gethostname()}: {reason}")
        return open_executor(artifact, entry, Limits(**message["limits"]), group)

    def _listen(self) -> None:
        """Reads rank 0's commands.

        Once rank 0 is gone it exits outright, since the main thread may be stuck in a collective.
        """
        try:
            while not (problem := (command := self._connection.receive())[0].get("error")):
                self._commands.put(command)
                if command[0].get("command") == "stop":
                    return
        except TimeoutError as silence:
            problem = f"Rank 0 hangs: it {silence}."
        except OSError:
            problem = "Rank 0 died, or its connection broke."
        with contextlib.suppress(OSError):
            print(f"error: rank {self._launch.rank} stops. {problem}", file=sys.stderr, flush=True)
        os._exit(1)


def main() -> None:
    """The entry point of a worker that rank 0 has started."""
    rank, size, local_rank, port, store_port = map(int, sys.argv[1:])
    env, timeout = TorchrunEnv(rank, size, local_rank, "127.0.0.1"), timedelta(seconds=communicator.STEP_LIMIT)
    try:
        _Worker(env, port, []).run(lambda: dist.TCPStore(env.master, store_port, timeout=timeout))
    except Error as error:
        sys.exit(f"error: {error}")
    os._exit(0)  # rank 0 is waiting, and unloading the libraries takes a second


if __name__ == "__main__":
    main()
