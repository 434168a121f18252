from tests.harness.host_counts import against_targets, count_steps


def test_the_hosts_work_in_a_step_stays_within_its_targets():
    steps = count_steps()
    assert [(name, value) for name, value, most in against_targets(steps) if value > most] == []
    sharing = steps["sharing"]
    assert sharing.waits == 1 and sharing.operators["_flash_attention_backward"] == 16
    assert sharing.bytes_moved.total() < steps["isolate"].bytes_moved.total() / 2
