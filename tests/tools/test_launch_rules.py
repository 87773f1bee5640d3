"""The launcher's decisions: hosts, places, addresses and blame."""

import re

import pytest

from jax_ep._tools.launch import coordinator
from jax_ep._tools.launch.agent.messages import decode, encode
from jax_ep._tools.launch.hosts import Host, parse_hosts, read_hostfile
from jax_ep._tools.launch.output import Lines
from jax_ep._tools.launch.placement import (
    Offer,
    Platform,
    choose_platform,
    count_ranks,
    rank_variables,
)
from jax_ep._tools.launch.verdict import Verdict


def read(tmp_path, data):
    (path := tmp_path / "hosts").write_bytes(data)
    return read_hostfile(path)


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nme@b.org\n",
        b"\xef\xbb\xbfa slots=2\r\nme@b.org\r\n",
        b"a slots=2\rme@b.org",
        b"# caf\xe9\n\n\ta\tslots = 2  # two\n \nme@b.org#\nc slots=0\n",
        b"a\xc2\xa0SLOTS=2 max_slots=4\nme@b.org",
        b"a max-slots=2\nme@b.org",
        b"a:2\nme@b.org",
        b"a\nme@b.org\na",
    ],
)
def test_host_files_as_people_save_them(tmp_path, data):
    assert read(tmp_path, data) == [Host("a", 2), Host("me@b.org")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\n\r\nb slots=two", "line 3 ('b slots=two'): `slots` is 'two', but must be a whole"),
        (b"a slots=-1", "`slots` is '-1'"),
        (b"a slots=", "`slots` is ''"),
        (b"a 8", "line 1 ('a 8'): '8' is neither"),
        (b"a b", "'b' is neither"),
        (b"a\n8", "line 2 ('8'): '8' is a number, not a host"),
        (b"a,b", "'a,b' is not a host's name"),
        (b"node[4-1]", "'[4-1]' is not a list of rising ranges"),
        (b"node[1-4", "'node[1-4' is not a host's name"),
        (b"node[1-999999999999]", "more than 10000 hosts are named"),
        (b"a:2222", "2222 in 'a:2222' looks like a port"),
        (b"-v", "'-v' is not a host's name"),
        (b"a:2 slots=2", "`slots` is given twice"),
        (b"a slots=4 max_slots=2", "`slots` is 4, but `max_slots` is 2"),
        ("a\nb".encode("utf-16"), "line 1: this is UTF-16, or not text. Save it as UTF-8"),
        (b"# a\n", "hosts: no host is named"),
        (b"a slots=0", "no host has a slot"),
    ],
)
def test_bad_host_files_give_the_line(tmp_path, data, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("a:2, b,fd00::1,a,", [("a", 3), ("b",), ("fd00::1",)]),
        ("node1,Node1,NODE1.", [("node1", 3)]),
        ("me@a,Me@a", [("me@a",), ("Me@a",)]),
        ("node[08-10,12]", [("node08",), ("node09",), ("node10",), ("node12",)]),
        ("me@n[9-10]-ib:4,b", [("me@n9-ib", 4), ("me@n10-ib", 4), ("b",)]),
        ("r[1-2]n[1,3]", [("r1n1",), ("r1n3",), ("r2n1",), ("r2n3",)]),
        ("10.0.0.[1-2]:4,1234@3a", [("10.0.0.1", 4), ("10.0.0.2", 4), ("1234@3a",)]),
        ("[fd00::1]:8", [("fd00::1", 8)]),
    ],
)
def test_a_list_of_hosts(text, hosts):
    assert parse_hosts(text) == [Host(*host) for host in hosts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b", "--hosts 'a b': 'a b' is not a host's name"),
        ("node1:2222", 'Give a port with --ssh "ssh -p 2222"'),
        ("me@node1:22", "22 in 'me@node1:22' looks like a port"),
        ("[fd00::1]:2222", "looks like a port"),
        ("a:0,1,2,3", "'a:0' has no slots"),
        ("a:0,b:1", "choose GPUs with CUDA_VISIBLE_DEVICES"),
        ("a:4,5,6,7", "'5' is a number, not a host"),
        ("a:1,4-7", "'4-7' is a number, not a host"),
        ("a:1,3@b:1", "'3@b' is a number, not a host"),
        ("node1,2,3", "'2' is a number, not a host"),
        ("10.0.0.1,0.2", "'0.2' is a number, not a host"),
        ("me@010.0.0.1", "is a number, not a host"),
        ("8", "'8' is a number, not a host"),
        ("n[1-99999]x[1-99999]", "more than 10000 hosts are named"),
    ],
)
def test_bad_lists_of_hosts_say_why(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_hosts(text)


def offers(hosts, gpus=8):
    return [Offer(host, gpus, port=7) for host in parse_hosts(hosts)]


@pytest.mark.parametrize(
    ("hosts", "total", "gpu_each", "counts"),
    [
        ("a,b", None, True, [8, 8]),
        ("a:2,b", None, True, [2, 8]),
        ("a,b,c", 12, True, [8, 4]),
        ("a,b", None, False, [1, 1]),
        ("a:1,b,c", 6, False, [1, 3, 2]),
    ],
)
def test_ranks_fill_the_hosts_in_order(hosts, total, gpu_each, counts):
    assert count_ranks(offers(hosts), total, gpu_each=gpu_each) == counts


def test_a_host_with_too_few_gpus_is_named():
    with pytest.raises(ValueError, match="9 processes need a GPU each, but 8 can be seen on b"):
        count_ranks(offers("a,b:9"), None, gpu_each=True)
    with pytest.raises(ValueError, match="No NVIDIA GPU is visible to nvidia-smi on b"):
        choose_platform(None, offers("a") + offers("b", gpus=0), share_gpu=False)


def test_two_names_of_one_machine_cannot_take_the_same_gpus():
    twins = [offer._replace(cards="GPU-1") for offer in offers("a,me@a.org")]
    with pytest.raises(ValueError, match=r"a and me@a\.org are one machine"):
        count_ranks(twins, None, gpu_each=True)


def test_each_rank_takes_the_next_gpu_of_its_host():
    ranks = rank_variables(Platform.GPU, [2, 1], {})
    assert [each["JAX_LOCAL_DEVICE_IDS"] for each in ranks] == ["0", "1", "0"]


def meet(first_address, wish):
    """The variables of a job on hosts a and b. As on Debian, a takes its own name for loopback."""
    own = [("192.0.2.1", "198.51.100.1", "fd00::1"), ("192.0.2.2", "198.51.100.2", "fd00::2")]
    names = {"a": "192.0.2.1", "b": "192.0.2.2", "fast": "198.51.100.1", "localhost": "127.0.0.1"}

    def routes(name, addresses, table):
        address = table.get(name, name)
        ends = [end for end in (*addresses, "127.0.0.1") if end[:4] == address[:4]]
        return {address: ends[0]} if ends else {}

    def survey(name):
        return [routes(name, own[0], names | {"a": "127.0.1.1"}), routes(name, own[1], names)]

    both = [
        Offer(Host("me@a"), 0, 7, first_address, network="a"),
        Offer(Host("b"), 0, 8, "192.0.2.2", "192.0.2.1", network="b"),
    ]
    return coordinator.choose(both, wish and coordinator.parse_address(wish), survey).variables({})


@pytest.mark.parametrize(
    ("first", "wish", "address", "listens"),
    [
        ("192.0.2.1", None, "192.0.2.1:7", "192.0.2.1:7"),
        ("127.0.1.1", None, "192.0.2.1:7", "192.0.2.1:7"),
        ("fd00::1", None, "[fd00::1]:7", "[fd00::1]:7"),
        ("", None, "192.0.2.1:7", "192.0.2.1:7"),
        ("192.0.2.1", "fast", "fast:7", "198.51.100.1:7"),
        ("192.0.2.1", "fast:99", "fast:99", "198.51.100.1:99"),
        ("192.0.2.1", "fd00::1", "[fd00::1]:7", "[fd00::1]:7"),
    ],
)
def test_the_coordinator_listens_only_where_the_other_hosts_reach_it(first, wish, address, listens):
    wanted = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": listens}
    assert meet(first, wish) == wanted


@pytest.mark.parametrize(
    ("wish", "message"),
    [
        ("localhost", "b takes that for itself"),
        ("b", "that is b, but rank 0 runs on me@a"),
        ("nowhere", "b finds no address or route for it"),
        ("a:70000", "with a port from 1 to 65535"),
    ],
)
def test_a_coordinator_that_the_ranks_could_not_reach_is_refused(wish, message):
    with pytest.raises(ValueError, match=message):
        meet("192.0.2.1", wish)


@pytest.mark.parametrize(
    ("pieces", "shown"),
    [
        ([(0, b"1%\r"), (0, b"2%\r"), (0, b"\n")], b"[0] 1%\r[0] 2%\r\n"),
        ([(0, b"a"), (0, b"b\r\n")], b"[0] ab\r\n"),
        ([(0, b"1%\r"), (1, b"a\n"), (0, b"2%\r")], b"[0] 1%\r\n[1] a\n[0] 2%\r"),
        ([(0, b"a"), (1, b"b\n"), (0, b"\n"), (0, b"\n")], b"[0] a\n[1] b\n[0] \n"),
    ],
)
def test_every_line_has_one_rank_and_its_tag(pieces, shown):
    lines = Lines()
    assert b"".join(lines.merge((rank, "stdout"), text) for rank, text in pieces) == shown


def test_a_login_scripts_text_does_not_spoil_a_message():
    assert decode(b"Welcome" + encode("beat", a=1)) == (b"Welcome", "beat", {"a": 1})
    assert decode(b"Welcome\n") == (b"Welcome\n", None, {})


GROUP = (0, {"timeout": 10})


@pytest.mark.parametrize(
    ("notes", "seconds", "cause"),
    [
        ([(0, {"ended": 1}), (1, {"exited": -9})], 0, "rank 1 on b got SIGKILL"),
        ([(1, {"exited": -6}), (0, {"ended": 1})], 0, "rank 1 on b got SIGABRT"),
        ([(1, {"exited": -40})], 0, "rank 1 on b got signal 40"),
        ([(1, {"exited": 0}), (0, {"ended": 1})], 0, "By then, rank 1 on b had ended"),
        ([(1, {"stopped": True}), (0, {"ended": 1})], 0, "rank 1 on b had been stopped"),
        ([GROUP, (1, {"stopped": True})], 10, None),
        ([GROUP, (1, {"stopped": True})], 13, "rank 1 on b stayed stopped"),
        ([GROUP, (1, {"stopped": True}), (1, {"stopped": False})], 99, None),
        ([(1, {"stopped": True})], 603, "stayed stopped by a signal for 600 s"),
        ([GROUP, (1, {"ended": 0})], 10, None),
        ([GROUP, (1, {"ended": 0})], 13, "rank 1 on b ended with status 0, but rank 0 did not"),
        ([GROUP, (1, {"ended": 0}), (0, {"ended": 0})], 99, None),
        ([(1, {"exited": 0})], 9999, None),  # Ranks with no group owe each other nothing.
        ([(0, {"joining": True}), (1, {"exited": 0})], 3, "without calling jax_ep.initialize()"),
    ],
)
def test_the_first_cause_is_blamed(notes, seconds, cause):
    verdict = Verdict(["", " on b"])
    for rank, state in notes:
        verdict.note(0, rank, state)
    failure = verdict.failure(seconds)
    assert cause in failure.cause if cause else failure is None
