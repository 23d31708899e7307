"""`tms-integrations doctor`, on this machine and on described ones."""

import dataclasses
import errno
import importlib
import json
import resource
import types

import pytest
import torch

from tests.system_calls import failing
from tms_integrations import cli
from tms_integrations._native import checkpoint, nvml, probes
from tms_integrations._neighbours import folder
from tms_integrations.cli._checks import host

GIB = 1 << 30
CHECKS = [
    "torch",
    "driver",
    "virtual_memory",
    "nvrtc",
    "allocator",
    "preload",
    "settings",
    "huge_pages",
    "locked_memory",
    "host_memory",
    "bookings",
    "backup_folder",
    "sglang",
    "vllm",
    "neighbours",
    "free_memory",
    "context_release",
]


class Machine:
    """A machine without faults, which a test then spoils."""

    def __init__(self, patch, root, capsys):
        self.patch, self.root, self.capsys = patch, root, capsys
        self.probe = {
            "driver_version": 13000,
            "driver_error": None,
            "devices": [("H100", True)] * 2,
            "nvrtc": "13.0",
            "nvrtc_error": None,
        }
        self.limits = {"in the system": 100 * GIB}
        patch.setattr(probes, "host_limits", lambda: self.limits)
        self.folder = {"direct_io": True, "in_memory": False, "free_bytes": 500 * GIB}
        patch.setattr(probes, "probe", lambda: probes.Probe(**self.probe))
        patch.setattr(probes, "probe_folder", lambda path: probes.FolderProbe(**self.folder))
        patch.setattr(torch.version, "cuda", "13.0")
        patch.setattr(host, "_SYS", root)
        patch.setattr(folder, "PARENT", root)
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "LD_PRELOAD"):
            patch.delenv(name, raising=False)
        self.write("kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
        self.engine("sglang", "1.0.1", True)
        self.engine("vllm", None, False)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text + "\n")

    def set(self, **variables):
        for name, value in variables.items():
            self.patch.setenv(name, value)

    def engine(self, name, version, takes_effect):
        def status():
            print("an engine's greeting")
            return types.SimpleNamespace(
                installed_version=version, takes_effect=takes_effect, reason="why", remedy="how"
            )

        self.patch.setattr(importlib.import_module(f"tms_integrations.{name}"), "status", status)

    def limit_rdma(self):
        self.write("class/infiniband/mlx5_0", "")
        self.patch.setattr(resource, "getrlimit", lambda _: (65536, 65536))

    def idle_with_old_driver(self):
        self.set(TMS_IDLE_SLEEP="30s", TMS_IDLE_RELEASE_CONTEXT="10min")
        self.patch.setattr(nvml, "gpu_uuids", lambda: ["a"])
        self.patch.setattr(nvml, "gpu_memory", lambda _: nvml.GpuMemory(0, GIB, GIB))
        self.patch.setattr(checkpoint, "_driver", object)

    def idle_without_nvml(self):
        self.set(TMS_IDLE_SLEEP="30s")
        self.patch.setattr(nvml, "_nvml", lambda: None)

    def doctor(self, *options):
        code = cli.main(["doctor", "--json", *options])
        report = json.loads(self.capsys.readouterr().out)
        assert report["ok"] == (code == 0)
        return code, {check["name"]: check for check in report["checks"]}


@pytest.fixture
def machine(monkeypatch, tmp_path, capsys):
    return Machine(monkeypatch, tmp_path, capsys)


@dataclasses.dataclass
class Fault:
    check: str
    status: str
    mentions: str
    cause: object


FAULTS = [
    Fault("torch", "error", "torch>=2.11",
          lambda m: m.patch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cu128"))),
    Fault("driver", "warning", "no libcuda",
          lambda m: m.probe.update(driver_version=None, driver_error="no libcuda", devices=[])),
    Fault("driver", "error", "CUDA 12.4", lambda m: m.probe.update(driver_version=12040)),
    Fault("driver", "error", "without CUDA",
          lambda m: m.patch.setattr(torch.version, "cuda", None)),
    Fault("virtual_memory", "error", "cuda:1 (vGPU)",
          lambda m: m.probe.update(devices=[("H100", True), ("vGPU", False)])),
    Fault("nvrtc", "warning", "nvidia-cuda-nvrtc",
          lambda m: m.probe.update(nvrtc=None, nvrtc_error="not there")),
    Fault("allocator", "error", "PYTORCH_ALLOC_CONF",
          lambda m: m.set(PYTORCH_ALLOC_CONF="max_split_size_mb:64, backend : cudaMallocAsync")),
    Fault("allocator", "error", "PYTORCH_NO_CUDA_MEMORY_CACHING",
          lambda m: m.set(PYTORCH_NO_CUDA_MEMORY_CACHING="1")),
    Fault("preload", "error", "tms-integrations run",
          lambda m: m.set(LD_PRELOAD="a.so /x/torch_memory_saver_hook_mode_preload.abi3.so")),
    Fault("preload", "error", "torch_memory_saver_cpp",
          lambda m: m.set(LD_PRELOAD="/x/torch_memory_saver_cpp.abi3.so")),
    Fault("settings", "warning", "mean TMS_HOST_LIMIT", lambda m: m.set(TMS_HOST_LIMT="1G")),
    Fault("preload", "warning", "TMS_INIT_ENABLE", lambda m: m.set(TMS_INIT_ENABLE="1")),
    Fault("settings", "error", "TMS_PACK", lambda m: m.set(TMS_PACK="perhaps")),
    Fault("huge_pages", "warning", "echo madvise",
          lambda m: m.write("kernel/mm/transparent_hugepage/enabled", "always madvise [never]")),
    Fault("locked_memory", "warning", "ulimit -l", Machine.limit_rdma),
    Fault("host_memory", "warning", "2.0 GiB on node 1",
          lambda m: m.limits.update({"on node 1": 2 * GIB})),
    Fault("host_memory", "warning", "Lower TMS_HOST_LIMIT",
          lambda m: m.set(TMS_HOST_LIMIT="200GiB")),
    Fault("backup_folder", "warning", "RAM", lambda m: m.folder.update(in_memory=True)),
    Fault("backup_folder", "warning", "direct I/O", lambda m: m.folder.update(direct_io=False)),
    Fault("backup_folder", "warning", "1.0 GiB", lambda m: m.folder.update(free_bytes=GIB)),
    Fault("vllm", "warning", "0.1.0: the plugin will not take effect: why",
          lambda m: m.engine("vllm", "0.1.0", False)),
    Fault("neighbours", "warning", "only user", lambda m: folder.check_folder().chmod(0o755)),
    Fault("free_memory", "error", "libnvidia-ml", Machine.idle_without_nvml),
    Fault("context_release", "warning", "570", Machine.idle_with_old_driver),
]  # fmt: skip


def test_healthy_machine_passes_strictly(machine):
    code, checks = machine.doctor("--strict")
    assert (code, list(checks)) == (0, CHECKS)
    assert checks["driver"]["detail"] == "CUDA 13.0; 2 x H100"
    assert (checks["sglang"]["status"], checks["vllm"]["status"]) == ("ok", "skipped")


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.check}: {fault.mentions}")
def test_fault_is_found_alone_and_has_a_remedy(machine, fault):
    fault.cause(machine)
    code, checks = machine.doctor()
    (found,) = [check for check in checks.values() if check["remedy"]]
    assert (found["name"], found["status"]) == (fault.check, fault.status)
    assert fault.mentions in found["detail"] + found["remedy"]
    assert code == (1 if fault.status == "error" else 0)
    assert machine.doctor("--strict")[0] == 1


def test_expandable_segments_matter_only_in_whole_process_mode(machine):
    machine.set(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert machine.doctor()[1]["allocator"]["status"] == "ok"
    machine.set(TMS_INIT_ENABLE="1")
    assert machine.doctor()[1]["allocator"]["status"] == "error"


def test_each_limit_is_shown_in_a_ray_worker(command):
    result = command("doctor", "--json", RAY_RAYLET_PID=1, RAY_memory_usage_threshold=0)
    check = json.loads(result.stdout)["checks"][CHECKS.index("host_memory")]
    assert check["status"] == "warning" and check["detail"].startswith("0.0 GiB available")
    assert "GiB in the system" in check["detail"] and "0.0 GiB below" in check["detail"]


def test_a_folder_that_cannot_be_locked_is_reported(machine):
    probes.booked_bytes()  # loads the core
    with failing("fcntl", errno.ENOLCK):
        check = machine.doctor()[1]["bookings"]
    assert check["status"] == "warning" and "cannot lock /dev/shm" in check["detail"]


def test_check_that_crashes_does_not_stop_the_others(machine):
    machine.patch.setattr(probes, "probe", lambda: 1 / 0)
    code, checks = machine.doctor()
    assert (code, list(checks)) == (1, CHECKS)
    assert "ZeroDivisionError" in checks["driver"]["detail"]
    assert checks["backup_folder"]["status"] == "ok"


def test_this_machine(command, device):
    result = command("doctor", "--json")
    checks = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert (result.returncode, list(checks)) == (0, CHECKS), result.stdout
    if device == "cuda":
        assert checks["driver"] == checks["virtual_memory"] == checks["nvrtc"] == "ok"


def test_text_report_gives_the_remedy_for_a_real_fault(command, tmp_path):
    (tmp_path / "file").touch()
    result = command("doctor", TMS_DISK_BACKUP_DIR=tmp_path / "file")
    assert result.returncode == 1
    assert "error    backup_folder" in result.stdout
    assert "Remedy: Set TMS_DISK_BACKUP_DIR" in result.stdout
    assert result.stdout.splitlines()[-1].startswith("1 error(s)")
