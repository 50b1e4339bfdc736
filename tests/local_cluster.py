"""A Ray cluster that listens on loopback and makes no outside connections, and fault injection for its workers."""

import os
import signal
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil

from manyways.storage.run_directory import RunDirectory
from manyways.sweeps import worker

POLL_SECONDS = 0.05


@contextmanager
def start_local_cluster(num_cpus):
    """Yield the cluster's address. The caller is not connected to it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # a short path, because it contains Unix sockets
        # Without a cluster config in HOME, Ray queries the cloud providers' metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        environment = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": home,
            "HOME": home,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        }
        with mock.patch.dict(os.environ, environment):
            from ray.cluster_utils import Cluster  # reads the environment variables on import

            head_node_args = {
                "num_cpus": num_cpus,
                "num_gpus": 0,
                "include_dashboard": False,
                "node_ip_address": "127.0.0.1",
                "object_store_memory": 10**8,
            }
            cluster = Cluster(initialize_head=True, head_node_args=head_node_args)
            try:
                yield cluster.address
            finally:
                cluster.shutdown()


@contextmanager
def kill_worker_after_checkpoint(output_directory):
    """Kill one worker once an unfinished run has a checkpoint in `output_directory`. Yield the list of killed PIDs."""
    killed_pids = []
    stop_event = threading.Event()

    def poll_and_kill():
        while not killed_pids and not stop_event.wait(POLL_SECONDS):
            if has_unfinished_checkpoint(output_directory):
                killed_pids.extend(find_worker_pids())
        for pid in killed_pids:
            os.kill(pid, signal.SIGKILL)

    thread = threading.Thread(target=poll_and_kill)
    thread.start()
    try:
        yield killed_pids
    finally:
        stop_event.set()
        thread.join()


def has_unfinished_checkpoint(output_directory):
    checkpoints = output_directory.glob("*/*/checkpoint.*")
    return any(not RunDirectory(checkpoint.parent).is_finished for checkpoint in checkpoints)


def find_worker_pids():
    """Return the PIDs of a Ray worker and of its training process, among the descendants of this process."""
    for process in psutil.Process().children(recursive=True):
        if process.is_running() and worker.__name__ in process.cmdline():
            return [process.ppid(), process.pid]
    return []
