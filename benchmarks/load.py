"""Twenty visitors at once on loopback, sending the page's own events: errors, mix-ups, latency and memory."""

import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil

from packing.core.errors import count
from tests.harness.serving import serving
from tests.harness.visitor import Visitor

VISITORS, REQUESTS = 20, 500


def edit(visitor: Visitor, view: str, times: int) -> list[float]:
    seconds = []
    for _ in range(times):
        mark, start = uuid.uuid4().hex[:8], time.perf_counter()
        row = visitor.panel(view, text=f"My mark is {mark}.\nAnd yours?", capacity=64)["data"]["row"]
        seconds.append(time.perf_counter() - start)
        if mark not in "".join(row["tokens"]):
            raise RuntimeError("A visitor got another's result.")
        time.sleep(0.5)
    return seconds


def edit_mask(visitor: Visitor) -> list[float]:
    seconds = []
    for column in range(11):
        start = time.perf_counter()
        if visitor.panel("editor", flips=f"16.{column}")["facts"]["opened"] != "1 cell":
            raise RuntimeError("The edit was not applied.")
        seconds.append(time.perf_counter() - start)
    return seconds[1:]  # the first also runs the examples alone


def main() -> None:
    with serving(PACKING_LAB_PUBLIC="1") as (address, pid), ThreadPoolExecutor(VISITORS + 1) as pool:
        time.sleep(2)
        timer, *crowd = (Visitor(address) for _ in range(VISITORS + 1))

        def together(label: str, visitors: list[Visitor], view: str, times: int) -> None:
            seconds = sorted(s for each in pool.map(lambda v: edit(v, view, times), visitors) for s in each)
            memory = psutil.Process(pid).memory_info().rss / 2**20
            spread = f"median {statistics.median(seconds):.2f} s, worst {seconds[-1]:.2f} s"
            print(f"{label}: {count(len(seconds), 'request')}, {spread}; the server holds {memory:,.0f} MB", flush=True)

        def benchmark(label: str) -> None:
            facts = timer.panel("speed", effort="quick")["facts"]
            print(
                f"Speed {label}: isolate {facts['isolate_rate']} tokens a second, gain {facts['isolate_gain']}",
                flush=True,
            )

        together("Leak, one visitor", crowd[:1], "leak", 1)
        edits = edit_mask(timer)
        print(f"An edit of the mask: median {statistics.median(edits):.2f} s, worst {max(edits):.2f} s", flush=True)
        together("Leak", crowd, "leak", 1)
        for _ in range(2):
            together("Pack", crowd, "pack", REQUESTS // VISITORS)
        benchmark("alone")
        for view, visitors, times in (("leak", crowd[:5], 1), ("pack", crowd, 20)):
            running = pool.submit(benchmark, f"beside {view}")
            together(f"{view.title()} during a benchmark", visitors, view, times)
            running.result()


if __name__ == "__main__":
    main()
