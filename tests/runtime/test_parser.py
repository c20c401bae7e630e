from hypothesis import given
from hypothesis import strategies as st

from polybus.runtime.bus.parser import Parser, Parts, cut

HEADERS = b"NATS/1.0\r\nA: b\r\n\r\n"
words = st.sampled_from([b"a.b", b"p1", b"x\x0cp2", b"\xff", b"7"])
payloads = st.binary(max_size=20) | st.sampled_from([b"MSG a p1 1\r\nx\r\n", b"PING\r\n"])
messages = st.tuples(
    st.sampled_from([b"p1", b"p20", b"1"]), words, st.just(b"") | words, st.sampled_from([b"", HEADERS]), payloads
)
controls = st.sampled_from([b"PING\r\n", b"PONG\r\n", b'INFO {"a": "MSG"} \r\n', b"-ERR 'Slow Consumer'\r\n"])


def spelled(item):
    if isinstance(item, bytes):
        return item
    key, subject, reply, headers, payload = item
    sizes = [len(headers), len(headers + payload)] if headers else [len(payload)]
    line = [b"HMSG" if headers else b"MSG", subject, key, reply, *(b"%d" % size for size in sizes)]
    return b" ".join(filter(None, line)) + b"\r\n" + headers + payload + b"\r\n"


@given(st.lists(messages | controls, max_size=8), st.integers(1, 200))
def test_reads_of_any_size_give_our_messages_and_leave_the_rest_whole(items, size):
    splitter, data = Parser(), b"".join(map(spelled, items))
    results = [splitter.feed(data[start : start + size]) for start in range(0, len(data), size)]
    ours = [item for item in items if isinstance(item, tuple) and item[0] != b"1"]
    assert [message for found, _ in results for message in found] == ours
    assert b"".join(others for _, others in results) == b"".join(spelled(item) for item in items if item not in ours)


def test_a_message_that_lost_a_part_is_not_delivered_and_does_not_spoil_the_next():
    parts, pieces = Parts(), list(cut("sender", b"abcdef", 2))
    assert [parts.add(b"p1", *pieces[index]) for index in (0, 2, 1, 2, 0, 0, 1, 2)] == [None] * 7 + [b"abcdef"]
