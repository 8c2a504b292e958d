"""A TCP relay that stalls, to hold a client in the middle of its work for as long as need be."""

import select
import socket
import threading


class Relay:
    """Passes about `allowance` bytes on to a daemon, and then nothing either way."""

    def __init__(self, daemon, allowance):
        host, port = daemon.tcp.split(":")
        self._target, self._allowance = (host, int(port)), allowance
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.stalled, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()

    def _serve(self):
        peers, clients = {}, set()
        while self._allowance > 0 and not self._closed.is_set():
            for ready in select.select([self._listener, *peers], [], [], 0.1)[0]:
                if ready is self._listener:
                    client, server = ready.accept()[0], socket.create_connection(self._target)
                    peers |= {client: server, server: client}
                    clients.add(client)
                elif data := ready.recv(16384):
                    peers[ready].sendall(data)
                    self._allowance -= len(data) if ready in clients else 0
                else:
                    peers.pop(ready).close()
        self.stalled.set()
        self._closed.wait()
        for one in [self._listener, *peers]:
            one.close()
