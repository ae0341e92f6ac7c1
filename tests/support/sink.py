"""Servers on loopback that keep every byte that reaches them."""

import contextlib
import socket
import threading

from support.agsh import PATIENCE


class Sink:
    """Takes TCP and UDP on one port, and a Unix socket at `path` if that is given."""

    def __init__(self, path=None, host="127.0.0.1"):
        self.received = bytearray()
        self.sockets = [socket.create_server((host, 0), backlog=100), socket.socket(type=socket.SOCK_DGRAM)]
        self.address = self.sockets[0].getsockname()
        self.port = self.address[1]
        self.sockets[1].bind(self.address)
        if path:
            self.sockets.append(socket.create_server(str(path), family=socket.AF_UNIX))
            path.chmod(0o777)
        for own in self.sockets:
            serve = self.keep if own.type == socket.SOCK_DGRAM else self.accept
            threading.Thread(target=serve, args=[own], daemon=True).start()

    def accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.keep, args=[listener.accept()[0]], daemon=True).start()

    def keep(self, connection):
        with contextlib.suppress(OSError), connection:
            connection.settimeout(PATIENCE)
            while data := connection.recv(1 << 16):
                self.received += data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for own in self.sockets:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
            own.close()
