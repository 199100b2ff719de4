"""CPU time of one check plus one record. Usage: python tests/benchmarks/loop_speed.py"""

import hashlib
import json
import time

from spanbrake.loops import LoopDetector

STEPS = 2000
WORK = {
    "new calls, new results": lambda i: ("search", {"query": f"topic {i}", "limit": 5}, f"hit {i}"),
    "new calls, JSON results": lambda i: ("user", {"id": i}, {"id": i, "name": "Ada", "age": 36}),
    "bulk writes answering ok": lambda i: ("send", {"to": f"u{i}@x.test", "body": "Hi"}, "ok"),
    "one call, changing results": lambda i: ("next_page", {}, f"rows from {i}"),
    "edit and test": lambda i: ("test", {}, f"{i} failed") if i % 2 else ("edit", {"n": i}, "ok"),
    "a loop that is not stopped": lambda i: ("get", {"id": 1}, "same"),
}


def seconds(work, repeats=7):
    """The best of several runs."""
    best = float("inf")
    for _ in range(repeats):
        start = time.process_time()
        work()
        best = min(best, time.process_time() - start)
    return best


def drive(detector, steps):
    for tool, args, result in steps:
        detector.check(tool, args)
        detector.record(tool, args, result)


def textbook(steps):
    """The usual hand-written detector, as a yardstick: hash the sorted JSON, and count."""
    counts = {}
    for tool, args, _ in steps:
        key = hashlib.sha256((tool + json.dumps(args, sort_keys=True)).encode()).digest()
        counts[key] = counts.get(key, 0) + 1


def per_step(make, detector, start=0):
    steps = [make(i) for i in range(start, start + STEPS)]
    return seconds(lambda: drive(detector, steps)) / STEPS * 1e6


def main():
    plain = WORK["new calls, new results"]
    steps = [plain(i) for i in range(STEPS)]
    print(f"{'sha256 of sorted JSON':32}{seconds(lambda: textbook(steps)) / STEPS * 1e6:7.1f} µs")
    for name, make in WORK.items():
        print(f"{name:32}{per_step(make, LoopDetector()):7.1f} µs")

    detector = LoopDetector()
    drive(detector, map(plain, range(100_000)))
    print(f"{'new calls after 100,000 steps':32}{per_step(plain, detector, 100_000):7.1f} µs")
    fresh = seconds(lambda: [detector.fresh() and None for _ in range(STEPS)]) / STEPS
    print(f"{'fresh()':32}{fresh * 1e6:7.1f} µs")

    data = b"a line of text\n" * 700_000
    hashed = seconds(lambda: hashlib.sha256(data))
    for name, make in {"text": bytearray(data).decode, "bytes": lambda: data + b"."}.items():
        copies = [make() for _ in range(7)]  # Python remembers the hash of an object
        ours = seconds(lambda left=copies: drive(detector.fresh(), [("read", {}, left.pop())]))
        print(f"{'10 MB of ' + name:32}{ours * 1e3:7.1f} ms, {ours / hashed:.2f} of SHA-256's time")


if __name__ == "__main__":
    main()
