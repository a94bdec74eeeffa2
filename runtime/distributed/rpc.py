"""The connection between rank 0 and a worker. It carries commands, errors and heartbeats.

A message is JSON with, perhaps, tensors in the safetensors format. Nothing is pickled.
"""

import contextlib
import json
import select
import socket
import struct
import threading
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor

SILENCE_LIMIT = 20  # seconds without a heartbeat from a rank that has loaded

Message = dict[str, Any]

_SIZES = struct.Struct("<4sIQ")  # a mark, then the bytes of JSON and of tensors. A heartbeat has neither
_MARK = b"kiln"


class Connection:
    """One end of it. `receive` and `send` raise OSError once the other end is gone, or TimeoutError if it is silent."""

    def __init__(self, connection: socket.socket, timeout: int) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address: str = connection.getsockname()[0]  # of this end
        self.timeout = timeout  # seconds
        self._socket = connection
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._sending = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._beat, name="lmkiln-heartbeat", daemon=True).start()

    def send(self, message: Message, tensors: Mapping[str, Tensor] | None = None) -> None:
        self._send(_frame(json.dumps(message).encode(), safetensors.torch.save(dict(tensors)) if tensors else b""))

    def receive(self) -> tuple[Message, dict[str, Tensor]]:
        while True:
            mark, text, tensors = _SIZES.unpack(self._read(_SIZES.size))
            if mark != _MARK:
                raise ConnectionError("the other end is not an lmkiln rank")
            if text:
                return json.loads(self._read(text)), safetensors.torch.load(self._read(tensors)) if tensors else {}

    def close(self, final_message: Message | None = None) -> None:
        """Never waits long, even for a peer that has stopped reading. It wakes any thread that is using the link."""
        self._closed.set()
        if final_message and self._sending.acquire(timeout=2):
            with contextlib.suppress(OSError):
                self._socket.send(_frame(json.dumps(final_message).encode(), b""), socket.MSG_DONTWAIT)
            self._sending.release()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _send(self, frame: bytes) -> None:
        with self._sending:
            self._socket.sendall(frame)

    def _read(self, size: int) -> bytes:
        content = bytearray()
        silent = 0  # counted in waits and not by the clock, so that a pause of this process is not held against a peer
        while len(content) < size:
            if not self._readable.poll(1000):
                if (silent := silent + 1) >= self.timeout:
                    raise TimeoutError(f"has not answered for {silent} s")
            elif piece := self._socket.recv(min(size - len(content), 1 << 20)):
                content += piece
                silent = 0
            else:
                raise ConnectionError("closed its connection")
        return bytes(content)

    def _beat(self) -> None:
        with contextlib.suppress(OSError):
            while not self._closed.wait(1):
                self._send(_frame(b"", b""))


def _frame(text: bytes, tensors: bytes) -> bytes:
    return _SIZES.pack(_MARK, len(text), len(tensors)) + text + tensors
