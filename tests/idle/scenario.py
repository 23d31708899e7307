"""Several clients send 500 requests to three servers on one GPU, one of which is killed.

    python -m tests.idle.scenario --vllm-python ENV/bin/python --sglang-python ENV/bin/python

No two of the KV caches fit the GPU together. Each server has weights of its own, so that its tokens
show whose memory served a request.
"""

import argparse
import http.client
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from tests.engines.models import write_llama
from tests.engines.servers import Refused
from tests.idle import servers as idle_servers
from tms_integrations import cli

REQUESTS, CLIENTS, TOKENS = 500, 6, 12
PROMPTS = [list(range(first, first + 10 + first % 7)) for first in range(100, 9000, 1500)]
# Batches and cached prefixes would change the rounding, and with it the tokens.
ONE_AT_A_TIME = {
    "sglang": {"max_running_requests": 1, "disable_radix_cache": True},
    "vllm": {"max_num_seqs": 1, "no_enable_prefix_caching": True},
}
# TMS_IDLE_SLEEP has to be enough, without any flag or development mode.
NO_FLAGS = {"enable_memory_saver": None, "enable_weights_cpu_backup": None}
IDLE_TIMES = ["forever", "300ms", "forever"]


def send_requests(servers, seed=0):
    """Kills the last of `servers` halfway. Returns how long each answered request took."""
    expected = [[server.complete(prompt, TOKENS) for prompt in PROMPTS] for server in servers]
    assert len({str(tokens) for tokens in expected}) == len(servers), "two servers answer alike"
    victim, killed = len(servers) - 1, threading.Event()

    def send(number):
        chance = random.Random(seed * REQUESTS + number)
        time.sleep(chance.expovariate(10))
        if number == REQUESTS // 2:
            servers[victim].complete(PROMPTS[0], 1)  # It now holds memory that the others need.
            killed.set()
            servers[victim].close()
        while True:
            index = chance.randrange(victim if killed.is_set() else len(servers))
            prompt, start = chance.randrange(len(PROMPTS)), time.perf_counter()
            try:
                tokens = servers[index].complete(PROMPTS[prompt], TOKENS)
            except (OSError, Refused, http.client.HTTPException):
                if index == victim and killed.is_set():
                    continue
                raise
            assert tokens == expected[index][prompt], f"server {index} gave wrong tokens"
            return time.perf_counter() - start

    clients = ThreadPoolExecutor(CLIENTS)
    try:
        return list(clients.map(send, range(REQUESTS)))
    finally:
        clients.shutdown(wait=False, cancel_futures=True)


def run(lineup, folder):
    cache_bytes = int(0.55 * idle_servers.only_gpu()[1])
    with ExitStack() as stack:
        servers = []
        for number, (engine, python) in enumerate(lineup):
            model = write_llama(folder / f"model-{number}", seed=number)
            env = {"TMS_IDLE_SLEEP": IDLE_TIMES[number], "VLLM_SERVER_DEV_MODE": "0"}
            args = ONE_AT_A_TIME[engine] | NO_FLAGS
            place = folder / f"server-{number}"
            server = idle_servers.start(
                engine, python, model, "tiny", place, cache_bytes, env, **args
            )
            servers.append(stack.enter_context(closing(server)))
        try:
            for server in servers:
                server.wait()
            seconds = sorted(send_requests(servers))
        except Exception:
            for number, server in enumerate(servers):
                print(f"== server {number}\n{server.log()[-3000:]}")
            raise
        finally:
            cli.main(["stats"])
        turns = [server.log().count("gives way to") for server in servers]
    assert all(turns), f"the servers gave way {turns} times"
    print(
        f"All {len(seconds)} requests got the right tokens, half within "
        f"{seconds[len(seconds) // 2]:.2f} s and all within {seconds[-1]:.2f} s. The servers gave "
        f"way {turns} times."
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    idle_servers.add_python_options(parser)
    lineup = idle_servers.lineup(parser.parse_args())
    if not lineup:
        parser.error("give --vllm-python, --sglang-python or both")
    with tempfile.TemporaryDirectory() as folder:
        run(lineup, Path(folder))


if __name__ == "__main__":
    main()
