"""The store that a survivor hosts in rank 0's stead is watched for as long as it holds the job's port."""

import pytest

from fng._rendezvous import polls
from fng.local import free_port
from fng.torch._stores import TcpEntrances, TorchStore, open_store


def hears(entrances, lost, newcomer, knock):
    newcomer.set("knock", knock)
    # The first is the one that it hosts. It has a second while it looks at rank 0's address, which is the same here.
    return any(
        len(stores := entrances.watched(lost)) == 1 + (0 in lost) and stores[0].get("knock") == knock for _ in polls(10)
    )


@pytest.mark.quick
def test_a_survivors_store_is_watched_after_rank_0_is_back_and_after_another_job_has_closed():
    entrances = TcpEntrances(TorchStore(), "127.0.0.1", port := free_port(), 1, is_host=False, has_agent=False)
    assert not entrances.watched([2])
    kept = next(stores for _ in polls(10) if (stores := entrances.watched([0])))
    newcomer = open_store("127.0.0.1", port, serve=False).for_all_starts()
    assert hears(entrances, [0], newcomer, b"lost")
    assert hears(entrances, [], newcomer, b"back")
    entrances.close()  # as one job's door does, while another's still has the store
    assert hears(entrances, [0], newcomer, b"lost again")
    assert entrances.watched([0])[0] is kept[0]
    entrances.close()
