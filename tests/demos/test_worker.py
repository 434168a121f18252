import time
from concurrent.futures import ThreadPoolExecutor

from demos.checkpoints.worker import model_work


def test_steps_of_different_jobs_never_overlap():
    running = []

    @model_work()
    def job(_, name):
        for _step in range(5):
            running.append(name)
            time.sleep(0.002)
            seen = running.copy()
            running.remove(name)
            yield seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: list(job.run(None, name)), "abcd")) == [[[name]] * 5 for name in "abcd"]
