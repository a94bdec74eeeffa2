"""The work behind the stand-in for libhccl.so. Ranks meet at rank 0, over a socket that the root info names."""

import ctypes
import traceback
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from multiprocessing.connection import Client, Listener

import torch

_INTERNAL_ERROR = 4


class Hccl:
    def __init__(self, library, npu):
        self._npu = npu
        self._library = ctypes.CDLL(library)  # from now on, the loader finds it by its bare name
        self._callbacks = []
        self._provide("make_root", c_void_p, c_size_t)
        self._provide("join", c_uint32, c_void_p, c_size_t, c_uint32, ctypes.POINTER(c_void_p))
        self._provide("leave", c_void_p)
        self._provide("enqueue", c_bool, c_void_p, c_void_p, c_uint64, c_char_p, c_void_p, c_void_p)

    def make_root(self, root, size):
        self._listener = Listener(family="AF_UNIX", backlog=8)
        ctypes.memmove(root, self._listener.address.encode().rjust(size, b"\0"), size)  # so its last byte counts

    def join(self, ranks, root, size, rank, handle):
        assert self._npu.current_device() == rank, "two ranks share an NPU"
        if rank == 0:
            with self._listener:
                peers = dict(sorted((peer.recv(), peer) for peer in (self._listener.accept() for _ in range(1, ranks))))
            assert list(peers) == list(range(1, ranks))
        else:
            peers = {0: Client(ctypes.string_at(root, size).lstrip(b"\0").decode())}
            peers[0].send(rank)
        handle[0] = self._npu.new("communicator", peers)

    def leave(self, handle):
        for peer in self._npu.delete("communicator", handle).values():
            peer.close()

    def enqueue(self, is_sum, send, receive, count, type_name, handle, stream):
        dtype, peers = getattr(torch, type_name.decode()), self._npu.find("communicator", handle)

        def work():
            own = self._npu.span(send, count * dtype.itemsize).numpy().tobytes()
            if 0 in peers:
                peers[0].send(own)
                shares = peers[0].recv()
            else:
                shares = [own, *(peer.recv() for peer in peers.values())]
                for peer in peers.values():
                    peer.send(shares)
            stacked = torch.stack([torch.frombuffer(bytearray(share), dtype=dtype) for share in shares])
            result = (stacked.sum(0) if is_sum else stacked.flatten()).view(torch.uint8)
            self._npu.span(receive, len(result)).copy_(result)

        self._npu.find("stream", stream).append(work)

    def _provide(self, name, *types):
        def guarded(*arguments):
            try:
                getattr(self, name)(*arguments)
            except Exception:
                traceback.print_exc()
                return _INTERNAL_ERROR
            return 0

        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(guarded))
        c_void_p.in_dll(self._library, name).value = ctypes.cast(self._callbacks[-1], c_void_p).value
