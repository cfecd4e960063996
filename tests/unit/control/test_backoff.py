from splitserve.control.children import next_backoff_s


def test_a_worker_that_keeps_dying_waits_ever_longer_up_to_a_limit():
    pauses_s = [0.0]
    for _ in range(20):
        pauses_s.append(next_backoff_s(pauses_s[-1], lived_s=5, was_drained=False))
    assert pauses_s[1] < 1
    assert all(pauses_s[i + 1] >= min(2 * pauses_s[i], 30) for i in range(20))
    assert max(pauses_s) == 30


def test_a_long_life_or_a_drain_clears_the_record():
    first_s = next_backoff_s(0, lived_s=5, was_drained=False)
    assert next_backoff_s(30, lived_s=31, was_drained=False) == first_s
    assert next_backoff_s(30, lived_s=5, was_drained=True) == first_s
