import ctypes
import time

from smarttune.bench.driver import DriverError
from smarttune.bench.gpu import Gate


def test_the_gate_opens_after_each_launch_and_stays_open_once_a_launch_has_waited_behind_it():
    flag, tickets = ctypes.c_uint32(7), []
    gate = Gate(ctypes.addressof(flag), tickets.append)
    with gate.watched():
        with gate.shut():
            assert (flag.value, tickets) == (0, [1])
        assert flag.value == 1
        for _ in range(3):
            with gate.shut():
                while flag.value < tickets[-1]:
                    time.sleep(0.01)
        assert tickets == [1, 2]
        gate.is_stuck = False
        with gate.shut():
            assert (flag.value, tickets) == (2, [1, 2, 3])


def test_the_gate_stays_open_where_streams_cannot_wait():
    def refuse(ticket):
        tickets.append(ticket)
        raise DriverError("operation not supported")

    flag, tickets = ctypes.c_uint32(), []
    gate = Gate(ctypes.addressof(flag), refuse)
    for _ in range(3):
        with gate.shut():
            tickets.append("launch")
    assert tickets == [1, "launch", "launch", "launch"]
