"""Messages arrive whole and in order, however the socket cuts their bytes."""

import os
import socket

import pytest

from batchwell.transport.channel import Channel

MESSAGES = [(b"one", None), (b"", b"x" * 40), (b"three", bytes(range(256))), (b"four", None)]


@pytest.fixture
def ends():
    """A channel that never waits, and the socket at its other end."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    with ours, theirs:
        yield Channel(ours), theirs


def bytes_of(messages, ends):
    channel, peer = ends
    for message, attachment in messages:
        channel.send(message, attachment=attachment)
    return peer.recv(1 << 16)


def drain(channel):
    while channel.read():
        pass
    return list(channel.messages)


@pytest.mark.parametrize("piece", [1, 7, 60, 1000])
def test_any_cutting_gives_the_same_messages(piece, ends):
    channel, peer = ends
    sent = bytes_of(MESSAGES, ends)
    for start in range(0, len(sent), piece):
        peer.sendall(sent[start : start + piece])
        drain(channel)
    assert drain(channel) == MESSAGES and not channel.ended


def test_a_message_that_was_cut_off_is_never_delivered(ends):
    channel, peer = ends
    peer.sendall(bytes_of(MESSAGES[:3], ends)[:-1])
    peer.close()
    assert drain(channel) == MESSAGES[:2] and channel.ended


def test_a_descriptor_arrives_once_with_a_message_larger_than_the_socket(ends, tmp_path):
    sender, peer = ends
    peer.setblocking(False)
    receiver, message = Channel(peer), os.urandom(3 << 20)
    with open(tmp_path / "file", "w") as file:
        sender.send(message, [file.fileno()])
        assert sender.has_unsent
        while not drain(receiver):
            sender.flush()
    assert drain(receiver) == [(message, None)]
    with open(receiver.take_fd(), "w") as file:
        assert os.path.samestat(os.fstat(file.fileno()), os.stat(tmp_path / "file"))
    with pytest.raises(IndexError):
        receiver.take_fd()
