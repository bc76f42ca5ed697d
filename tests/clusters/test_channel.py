"""The channel between machines, over loopback."""

import contextlib
import errno
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbddp._objects.buffers.mappings import new_file
from nbddp._protocol import messages as m
from nbddp._protocol import network, tls
from nbddp._protocol.network import NetworkChannel


@pytest.fixture
def node():
    """A node that waits for its kernel: where it listens, who the two are, and its end once it has one."""
    ours, theirs = tls.Identity(), tls.Identity()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as threads:
        accepted = threads.submit(tls.accept, theirs.context(ours.certificate, server=True), listener, 30)
        yield listener.getsockname(), ours, theirs, accepted


@pytest.fixture
def connect(node):
    place, ours, theirs, accepted = node
    with contextlib.ExitStack() as closing:

        def connect_(place=place, files=new_file):
            pair = tls.dial(ours.context(theirs.certificate, server=False), *place)
            ends = NetworkChannel(*pair, new_file, True), NetworkChannel(*accepted.result(), files, False)
            for end in ends:
                closing.callback(end.close)
            return ends

        yield connect_


def holding(data):
    file = new_file()
    os.pwrite(file.fd, data, 0)
    return file


def next_word(channel):
    while isinstance((received := channel.receive())[0], m.Arriving):
        pass
    return received


def test_a_client_with_the_wrong_key_or_none_is_turned_away(node, connect):
    place, _, theirs, accepted = node
    with pytest.raises(OSError):
        tls.dial(tls.Identity().context(theirs.certificate, server=False), *place)
    with socket.create_connection(place, 10) as plain, contextlib.suppress(ConnectionError):
        plain.sendall(b">" + m.encode(m.Signal([0], "kill")))
        assert plain.recv(1) != b"+"
    assert not accepted.done()
    with socket.create_connection(place):  # one that says nothing does not hold the door
        kernel, supervisor = connect()
    kernel.send(m.ReadLog(3))
    assert supervisor.receive() == (m.ReadLog(3), [])


def test_the_kernel_refuses_a_node_with_the_wrong_key(node, connect):
    place, ours, _, _ = node
    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        tls.dial(ours.context(tls.Identity().certificate, server=False), *place)
    connect()


def test_nothing_crosses_in_the_clear(node, connect):
    seen = bytearray()

    def copy(source, target):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                seen.extend(data)
                target.sendall(data)

    def relay():
        for _ in range(2):
            ends = listener.accept()[0], socket.create_connection(node[0])
            for pair in (ends, ends[::-1]):
                threading.Thread(target=copy, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        kernel, supervisor = connect(listener.getsockname())
    kernel.send(m.Notice("plain words"))
    kernel.send(m.Segment(1), [holding(b"plain words" * 1000)])
    assert [type(next_word(supervisor)[0]) for _ in range(2)] == [m.Notice, m.Segment]
    assert len(seen) > 11_000 and b"plain words" not in seen


@pytest.mark.parametrize("size", [0, 1, network.CHUNK, 5 * network.CHUNK + 7])
def test_a_file_arrives_whole_in_either_direction(connect, size):
    ends, data = connect(), os.urandom(size)
    for sender, receiver in (ends, ends[::-1]):
        sender.send(m.Segment(9), [holding(data)])
        message, (file,) = next_word(receiver)
        assert message == m.Segment(9) and os.pread(file.fd, size + 1, 0) == data


def test_a_message_overtakes_a_transfer_and_a_cancel_ends_it(connect):
    kernel, supervisor = connect()
    os.ftruncate((huge := new_file()).fd, 1 << 30)
    kernel.send(m.Segment(1), [huge])
    kernel.send(m.Segment(2), [holding(b"after")])
    assert isinstance(supervisor.receive()[0], m.Arriving)
    with ThreadPoolExecutor(1) as threads:
        heard = threads.submit(lambda: [next_word(supervisor)[0] for _ in range(3)])
        kernel.send(m.Signal([0], "insist"))
        kernel.send(m.Cancel([1]))
    assert heard.result()[0] == m.Signal([0], "insist")
    assert m.Segment(2) in heard.result() and m.Cancel([1]) in heard.result()


def test_a_file_without_room_is_refused_and_the_channel_goes_on(connect):
    def full(on_disk):
        raise OSError(errno.ENOSPC, "No space left on device")

    kernel, supervisor = connect(files=full)
    kernel.send(m.Segment(4), [holding(bytes(1000))])
    assert next_word(supervisor) == (m.Stored(4, "[Errno 28] No space left on device"), [])
    kernel.send(m.ReadLog(0))
    assert next_word(supervisor) == (m.ReadLog(0), [])


def test_a_silent_node_is_given_up(node, monkeypatch):
    place, ours, theirs, accepted = node
    monkeypatch.setattr(network, "SILENCE", 1)
    kernel = NetworkChannel(*tls.dial(ours.context(theirs.certificate, server=False), *place), new_file, True)
    with accepted.result().incoming, accepted.result().outgoing, pytest.raises(TimeoutError):
        kernel.receive()
    assert kernel.cut_off
