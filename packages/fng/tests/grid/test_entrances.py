"""The store that a survivor hosts in rank 0's stead is watched for as long as it holds the job's port."""

import pytest

from fng._rendezvous import polls
from fng.local import free_port
from fng.torch._stores import TcpEntrances, TorchStore, is_listening, open_store


def hears(entrances, lost, newcomer, knock):
    newcomer.set("knock", knock)
    # The first is the one that it hosts. It has a second while it looks at rank 0's address, which is the same here.
    return any(
        len(stores := entrances.watched(lost)) == 1 + (0 in lost) and stores[0].get("knock") == knock for _ in polls(10)
    )


@pytest.mark.quick
def test_all_jobs_watch_a_survivors_store_and_it_ends_with_the_last():
    port = free_port()
    first, second = (TcpEntrances(TorchStore(), "127.0.0.1", port, 1, is_host=False, has_agent=False) for _ in range(2))
    assert not first.watched([2])
    assert any(first.watched([0]) for _ in polls(10))
    newcomer = open_store("127.0.0.1", port, serve=False).for_all_starts()
    assert hears(first, [0], newcomer, b"lost")
    assert hears(first, [], newcomer, b"back")
    assert hears(second, [], newcomer, b"in a job that has not seen the loss")
    first.close()
    assert hears(second, [], newcomer, b"after the first has closed")
    assert hears(second, [0], newcomer, b"lost again")
    second.close()
    assert any(not is_listening("127.0.0.1", port) for _ in polls(10))
