import time
from concurrent.futures import ThreadPoolExecutor

from demos.server.worker import in_turns


def test_steps_of_different_jobs_never_overlap():
    running = []

    @in_turns
    def job(name):
        for _ in range(5):
            running.append(name)
            time.sleep(0.002)
            seen = running.copy()
            running.remove(name)
            yield seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: list(job(name)), "abcd")) == [[[name]] * 5 for name in "abcd"]
