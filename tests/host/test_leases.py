import os

import pytest

from gpuyard.backend import open_node
from gpuyard.host.leases import Leased, read_leases, reserve, take, ticket
from gpuyard.model.gpu import Device, usable_devices
from gpuyard.model.lease import WaitRequest
from tests.nodes import node_file, sliced


@pytest.fixture
def node(tmp_path):
    with open_node(node_file(tmp_path, sliced("h100", "3g@0", "3g@4"), "h100")) as opened:
        yield opened.host, usable_devices(opened.gpus())


def test_second_taker_is_told_who_holds_it_until_it_is_released(node):
    host, (first, second, _) = node
    named = rf"0:0 is leased to \S+ \(pid {os.getpid()}\)"
    with take(host, [first]), take(host, [second]), pytest.raises(Leased, match=named):
        take(host, [first])
    take(host, [first]).release()
    assert read_leases(host).held == {}


def test_gpu_stands_for_its_slices_and_is_taken_whole_or_not_at_all(node):
    host, (first, second, _) = node
    with take(host, [second]):
        with pytest.raises(Leased):
            take(host, [Device(second.gpu)])
        assert not read_leases(host).holders(first)
        assert len(read_leases(host).holders(Device(second.gpu))) == 1


def test_shares_fill_a_gpu_and_exclude_a_whole_lease(node):
    host, (*_, gpu) = node

    def of_ten(size):
        return reserve(host, gpu, size, lambda held: size + sum(h.memory_bytes for h in held) <= 10)

    with of_ten(6), of_ten(3):
        with pytest.raises(Leased):
            of_ten(2)
        with pytest.raises(Leased):
            take(host, [gpu])
    with take(host, [gpu]), pytest.raises(Leased):
        of_ten(1)


def test_waiter_holds_back_only_later_arrivals_and_only_what_it_wants(node):
    host, (first, second, _) = node
    with ticket(host, WaitRequest(uid=0)) as early, ticket(host, WaitRequest(uid=0)) as late:
        early.want([first], "a slice")
        late.want([second], "a slice")
        leases = read_leases(host)
    (ahead,) = leases.ahead(late.number)
    assert (ahead.waits_for(first), ahead.waits_for(second)) == (True, False)
    assert not leases.ahead(early.number)
