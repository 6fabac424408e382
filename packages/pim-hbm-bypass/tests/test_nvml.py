"""NVIDIA's own Python bindings run here on a mock of the C library, so names and arguments are checked against them."""

import sys
import time
from collections import deque

import pytest

from fng import SetupError
from pim_hbm_bypass import Health, State
from pim_hbm_bypass.nvml import GpuMonitor

pynvml = pytest.importorskip("pynvml")
HEALTHY, DEGRADED, LOST = State


class Driver:
    """One GPU. `errors` maps a C function's name to the status that it returns."""

    def __init__(self):
        self.ecc, self.rows, self.xids, self.errors = [0, 0], [0, 0, 0, 0], deque(), {}
        self.users = self.event_sets = self.registered = 0

    def function(self, name):
        return lambda *arguments: self.errors.get(name) or getattr(self, name)(*arguments) or pynvml.NVML_SUCCESS

    def nvmlInitWithFlags(self, flags):
        self.users += 1

    def nvmlShutdown(self):
        self.users -= 1

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return index.value and pynvml.NVML_ERROR_INVALID_ARGUMENT

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        return uuid.value != b"GPU-12ab" and pynvml.NVML_ERROR_NOT_FOUND

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, counter, count):
        assert counter.value == pynvml.NVML_VOLATILE_ECC
        count._obj.value = self.ecc[kind.value]

    def nvmlDeviceGetRemappedRows(self, handle, *results):
        for result, value in zip(results, self.rows, strict=True):
            result._obj.value = value

    def nvmlEventSetCreate(self, events):
        self.event_sets += 1

    def nvmlEventSetFree(self, events):
        self.event_sets -= 1

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        self.registered = kinds.value

    def nvmlEventSetWait_v2(self, events, data, timeout):
        if not (self.xids and self.registered & pynvml.nvmlEventTypeXidCriticalError):
            return pynvml.NVML_ERROR_TIMEOUT
        data._obj.eventData = self.xids.popleft()


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", driver.function)
    monkeypatch.setattr(pynvml, "nvmlErrorString", lambda status: f"status {status}")
    yield driver
    assert driver.users == driver.event_sets == 0


@pytest.mark.quick
@pytest.mark.parametrize(
    ("field", "value", "state", "reason"),
    [
        ("ecc", [99, 0], HEALTHY, None),
        ("ecc", [100, 0], DEGRADED, "100 corrected ECC errors"),
        ("ecc", [500, 1], LOST, "1 uncorrectable ECC errors"),
        ("rows", [1, 1, 0, 0], DEGRADED, "2 rows were remapped"),
        ("rows", [0, 0, 1, 0], DEGRADED, "waits for a reset"),
        ("rows", [0, 0, 0, 1], LOST, "could not be remapped"),
        ("xids", deque([13, 31, 43]), HEALTHY, None),
        *[("xids", deque([13, xid]), DEGRADED, f"Xid {xid}") for xid in (63, 92)],
        *[("xids", deque([xid, 63]), LOST, f"Xid {xid}") for xid in (48, 64, 79, 94, 95)],
        ("errors", {"nvmlDeviceGetTotalEccErrors": pynvml.NVML_ERROR_GPU_IS_LOST}, LOST, "GPU is lost"),
    ],
)
def test_a_report_becomes_the_rank_s_health(driver, field, value, state, reason):
    health = Health(2)
    with GpuMonitor(health, 1, "12ab", interval=None) as monitor:
        assert monitor.poll() is HEALTHY
        setattr(driver, field, value)
        assert monitor.poll() is monitor.poll() is state
    assert [(change.rank, reason in change.reason) for change in health.log] == [(1, True)] * bool(reason)


def test_what_happened_before_the_job_loses_no_rank(driver):
    driver.ecc, driver.rows = [5000, 2], [3, 1, 0, 0]
    with GpuMonitor(Health(1), 0, 0, interval=None) as monitor:
        assert monitor.poll() is HEALTHY
        driver.ecc = [0, 0]  # cleared
        assert monitor.poll() is HEALTHY
        driver.ecc = [0, 1]
        assert monitor.poll() is LOST
    driver.rows = [3, 1, 0, 1]
    with GpuMonitor(Health(1), 0, 0, interval=None) as monitor:
        assert monitor.poll() is DEGRADED


def test_a_query_that_is_missing_or_fails_leaves_the_others_working(driver, caplog):
    driver.errors = dict.fromkeys(
        ["nvmlDeviceGetRemappedRows", "nvmlDeviceRegisterEvents"], pynvml.NVML_ERROR_NOT_SUPPORTED
    )
    with GpuMonitor(Health(1), 0, "GPU-12ab", interval=None) as monitor:
        assert monitor.unsupported == {"remapped rows", "Xid events"}
        driver.errors["nvmlDeviceGetTotalEccErrors"] = pynvml.NVML_ERROR_UNKNOWN
        assert monitor.poll() is HEALTHY
        assert len(caplog.messages) == 1 and "did not answer" in caplog.text
        del driver.errors["nvmlDeviceGetTotalEccErrors"]
        driver.ecc = [0, 1]
        assert monitor.poll() is LOST


def test_the_thread_polls_by_itself(driver):
    health, deadline = Health(1), time.monotonic() + 120
    with GpuMonitor(health, 0, 0, interval=0.001):
        for xid, state in (63, DEGRADED), (48, LOST):
            driver.xids.append(xid)
            while health.state(0) is not state:
                assert time.monotonic() < deadline
                time.sleep(0.001)


def test_a_monitor_that_cannot_start_says_why(driver, monkeypatch):
    with pytest.raises(SetupError, match=r"cannot watch GPU 3.*nvidia-smi -L"):
        GpuMonitor(Health(1), 0, 3)
    with pytest.raises(ValueError, match="interval is 0"):
        GpuMonitor(Health(1), 0, 0, interval=0)
    driver.errors["nvmlInitWithFlags"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    with pytest.raises(SetupError, match="Driver Not Loaded"):
        GpuMonitor(Health(1), 0, 0)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ModuleNotFoundError, match="pip install nvidia-ml-py"):
        GpuMonitor(Health(1), 0, 0)
