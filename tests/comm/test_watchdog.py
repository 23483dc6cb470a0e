"""The timekeeping for exchanges that end on a device. The stand-ins in test_faults.py show it ending a process."""

import queue
import threading
import time

import pytest
import torch

from ringattn_nn.comm import watchdog
from ringattn_nn.comm.watchdog import Watch, Watchdog


@pytest.fixture
def last_words(monkeypatch):
    messages = queue.Queue()

    def end_thread(error, message):
        messages.put(message)
        raise SystemExit

    monkeypatch.setattr(watchdog, "end_process", end_thread)
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    yield messages
    join_watchdogs()


def join_watchdogs():
    for thread in threading.enumerate():
        if thread.name == "ringattn-watchdog":
            thread.join(30)
            assert not thread.is_alive()


def watch(name, timeout, has_ended=lambda: False, has_failed=lambda: False):
    return Watch(timeout, lambda cause: f"{name}: {cause}", has_failed, has_ended)


def test_a_queue_longer_than_the_timeout_is_healthy_while_it_moves(last_words):
    keeper, start = Watchdog(), time.monotonic()
    for step in range(1, 5):
        keeper.add(watch("step", 0.5, lambda step=step: time.monotonic() > start + 0.2 * step))
    join_watchdogs()
    assert last_words.empty()


def test_the_oldest_open_exchange_is_blamed(last_words):
    keeper = Watchdog()
    keeper.add(watch("ended", 10)).cancel()
    keeper.add(watch("stalled", 0.2))
    keeper.add(watch("queued behind it", 0.01))
    assert last_words.get(timeout=30) == "stalled: no answer within 0.2 s"


def test_a_failed_library_is_reported_before_the_timeout(last_words):
    Watchdog().add(watch("step", 3600, has_failed=lambda: True))
    assert last_words.get(timeout=30) == "step: the library reported an error"


def test_the_programs_own_thread_frees_what_a_watch_holds(last_words):
    keeper, freed_by = Watchdog(), []

    class Event:
        def query(self):
            return True

        def __del__(self):
            freed_by.append(threading.current_thread())

    for _ in range(3):
        keeper.add(watch("step", 10, Event().query))
    join_watchdogs()
    keeper.add(watch("step", 10, lambda: True))
    assert freed_by == [threading.current_thread()] * 2


class CapturingDriver(threading.local):
    """CUDA while another thread captures a graph in the default, global mode. Each thread has its own state."""

    GLOBAL, RELAXED = 0, 2
    mode, device = GLOBAL, torch.device("cuda:0")

    def cuThreadExchangeStreamCaptureMode(self, pointer):
        self.mode, pointer._obj.value = pointer._obj.value, self.mode

    def set_device(self, device):
        self.device = device

    def query_event(self):
        if self.mode != self.RELAXED:
            raise RuntimeError("operation not permitted when stream is capturing")
        return self.device


def test_events_can_be_queried_during_a_graph_capture_and_on_their_own_device(last_words, monkeypatch):
    driver, device, asked_on = CapturingDriver(), torch.device("cuda:3"), []
    monkeypatch.setattr(watchdog.ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    monkeypatch.setattr(torch, "get_device_module", lambda _: driver)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    keeper = Watchdog()
    for _ in range(2):  # the thread leaves in between, and the next one starts in the global mode again
        keeper.add(Watch(10, str, lambda: False, lambda: not asked_on.append(driver.query_event()), device=device))
        join_watchdogs()
    assert last_words.empty()
    assert asked_on == [device] * 2
    assert driver.mode == driver.GLOBAL
