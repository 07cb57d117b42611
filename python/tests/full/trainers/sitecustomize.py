"""Refuses any connection from Python to another host, and notes it for the test."""

import socket

_LOCAL = (None, "", "127.0.0.1", "::1", "localhost", "0.0.0.0", socket.gethostname())


def _check(host):
    if host not in _LOCAL:
        with open("outside", "a") as file:
            print(host, file=file)
        raise OSError(f"The tests reach no other host, such as {host}.")


def _connect(self, address, connect=socket.socket.connect):
    if isinstance(address, tuple):
        _check(address[0])
    return connect(self, address)


def _look_up(host, *args, look_up=socket.getaddrinfo, **kwargs):
    _check(host)
    return look_up(host, *args, **kwargs)


socket.socket.connect, socket.getaddrinfo = _connect, _look_up
