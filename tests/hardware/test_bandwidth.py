import json
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from mfu_monitor import device_peak
from mfu_monitor.hardware import memory_copy, table
from mfu_monitor.hardware.bandwidth import listed_bandwidth, peak_bandwidth
from mfu_monitor.hardware.benchmark import Timing
from mfu_monitor.hardware.devices import Identity, identify
from tests.support.helpers import cli

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
H100 = "NVIDIA H100 80GB HBM3"


def listed(name, units=None):
    return peak_bandwidth(CPU, Identity("cuda", name, units))


@pytest.fixture
def card(monkeypatch):
    """Puts in a card as torch and NVML describe it, and returns its bandwidth. NVML refuses what is None."""

    def answer(value):
        if value is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return value

    def put_in(name, bits, mhz, *, units=None, kind="GPU", virtual=0, integrated=False):
        details = SimpleNamespace(name=name, uuid="aa", multi_processor_count=units, is_integrated=integrated)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: details)
        monkeypatch.setattr(torch.version, "hip", None)
        for function, fake in {
            "nvmlInit": lambda: None,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetHandleByUUID": lambda uuid: answer({f"{kind}-aa": kind}.get(uuid)),
            "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda _: "GPU",
            "nvmlDeviceGetVirtualizationMode": lambda _: answer(virtual),
            "nvmlDeviceGetMemoryBusWidth": lambda _: answer(bits),
            "nvmlDeviceGetMaxClockInfo": lambda _, clock: answer({pynvml.NVML_CLOCK_MEM: mhz}[clock]),
        }.items():
            monkeypatch.setattr(pynvml, function, fake)
        return peak_bandwidth(GPU, identify(GPU))

    return put_in


@pytest.mark.parametrize(
    ("name", "bits", "mhz", "datasheet"),
    [
        pytest.param("Tesla P100-SXM2-16GB", 4096, 715, 732, id="HBM2 of Pascal"),
        pytest.param("NVIDIA A30", 3072, 1215, 933, id="HBM2"),
        pytest.param(H100, 5120, 2619, 3350, id="HBM3"),
        pytest.param("NVIDIA B200", 7680, 3996, 7700, id="HBM3e"),
        pytest.param("NVIDIA RTX A6000", 384, 8001, 768, id="GDDR6"),
        pytest.param("NVIDIA GeForce RTX 4090", 384, 10501, 1008, id="GDDR6X"),
        pytest.param("NVIDIA GeForce RTX 5090", 512, 14001, 1792, id="GDDR7"),
    ],
)
def test_nvml_and_the_table_agree_for_each_kind_of_memory(card, name, bits, mhz, datasheet):
    found = card(name, bits, mhz)
    assert found.gb_per_s == pytest.approx(datasheet, rel=0.005)
    assert found.source == f"NVML, {bits} bits x {mhz} MHz x 2"
    assert listed(name).gb_per_s == datasheet
    assert device_peak(GPU).peak_gb_per_s == found.gb_per_s


def test_a_card_outside_the_table_has_nvmls_figure(card):
    found = card("NVIDIA GeForce RTX 3060 Ti", 256, 7001, virtual=None)
    assert found.gb_per_s == pytest.approx(448, rel=0.001)


@pytest.mark.parametrize(
    ("name", "bits", "mhz", "datasheet", "wrong"),
    [(H100, 5120, 5238, 3350, "6,705"), ("NVIDIA B200", 8192, 3996, 7700, "8,184")],
)
def test_a_driver_that_contradicts_the_table_is_overruled_and_named(card, name, bits, mhz, datasheet, wrong):
    found = card(name, bits, mhz)
    assert found.gb_per_s == datasheet and f"in place of NVML's {wrong} GB/s" in found.source


@pytest.mark.parametrize(("bits", "mhz"), [(None, None), (0, 8533), (256, None), (256, 0)])
def test_a_card_that_does_not_tell_falls_to_the_table(card, bits, mhz):
    assert card("NVIDIA GB10", bits, mhz) == (273, "device table, GB10")


def test_the_formula_is_not_used_for_unified_memory_or_a_part_of_a_card(card):
    assert card("NVIDIA Thor", 256, 4266, integrated=True).gb_per_s is None
    assert card("NVIDIA A10-4Q", 384, 6251, virtual=pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU).gb_per_s is None
    assert card(f"{H100} MIG 1g.10gb", 5120, 2619, kind="MIG").gb_per_s == 3350 / 8
    assert card("Acme MIG 1g.10gb", 5120, 2619, kind="MIG").gb_per_s is None


def test_a_broken_or_missing_nvml_falls_to_the_table(card, monkeypatch):
    card(H100, 5120, 2619)
    monkeypatch.delattr(pynvml, "nvmlDeviceGetMemoryBusWidth")
    assert peak_bandwidth(GPU, identify(GPU)) == (3350, "device table, H100 SXM")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert peak_bandwidth(GPU, identify(GPU)) == (3350, "device table, H100 SXM")


@pytest.mark.parametrize(
    ("name", "units", "gb_per_s"),
    [
        ("NVIDIA A100-SXM4-40GB", 108, 1555),
        ("NVIDIA A100-SXM4-80GB", 108, 2039),
        ("NVIDIA A100 80GB PCIe", 108, 1935),
        ("Tesla P100-PCIE-12GB", 56, 549),
        ("NVIDIA GH200 480GB", 132, 4000),
        ("NVIDIA GH200 144G HBM3e", 132, 4800),
        ("GH200", None, None),
        ("NVIDIA H20", 78, 4000),
        ("NVIDIA H20-3e", 78, None),
        ("NVIDIA GeForce RTX 3080", 68, 760),
        ("NVIDIA GeForce RTX 3080", 70, 912.4),
        ("NVIDIA GeForce RTX 3080", None, None),
        ("NVIDIA GeForce RTX 3060", 28, None),  # its 8 GB and 12 GB cards cannot be told apart
        ("AMD Instinct MI250X/MI250", 110, 1600),
        ("AMD Instinct MI300X", None, 5300),
        ("AMD Instinct MI300X VF", 304, 5300),
        ("AMD Instinct MI300X", 38, None),
        ("Intel(R) Data Center GPU Max 1550", 56, 1638),
        ("Acme Z9000", None, None),
        ("", None, None),
    ],
)
def test_each_variant_has_its_own_figure_or_none(name, units, gb_per_s):
    found = listed(name, units)
    assert found.gb_per_s == gb_per_s
    assert gb_per_s or repr(name) in found.source
    assert device_peak(name, sm_count=units).peak_gb_per_s == gb_per_s


@pytest.mark.parametrize(
    ("name", "gb_per_s"),
    [
        (f"{H100} MIG 1g.10gb", 3350 / 8),
        (f"{H100} MIG 1g.20gb", 3350 / 4),
        (f"{H100} MIG 3g.40gb", 3350 / 2),
        (f"{H100} MIG 7g.80gb", 3350),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb+me", 1555 / 8),
        ("NVIDIA H200 MIG 1g.18gb", 4800 / 8),
        ("NVIDIA H200 MIG 3g.71gb", 4800 / 2),
        ("NVIDIA A30 MIG 1g.6gb", 933 / 4),
        (f"{H100} MIG 1c.3g.40gb", None),
        (f"{H100} MIG 7g.160gb", None),
        (f"{H100} MIG", None),
    ],
)
def test_a_mig_slice_has_the_share_of_its_memory(name, gb_per_s):
    found = listed(name)
    assert found.gb_per_s == gb_per_s
    assert gb_per_s or "MIG slice" in found.source


def test_a_cpu_has_no_peak():
    assert peak_bandwidth(CPU, identify(CPU)) == (None, "a CPU's peak memory bandwidth is not known")


def test_a_variant_goes_by_names_of_its_own_row():
    for row in table.rows():
        assert all(set(memory.reported_as) <= set(row.reported_as) for memory in row.memory)


def test_the_devices_command_shows_the_peak(capsys):
    lines = [line.split() for line in cli(capsys, "devices")[1].splitlines()]
    assert [line[-1] for line in lines if line[:2] in (["H100", "SXM"], ["RTX", "3060"])] == ["3350", "-"]
    assert "4,800 GB/s; device table, H200 SXM" in cli(capsys, "devices", "NVIDIA H200")[1]
    assert "a6000.txtpb" in cli(capsys, "devices", "NVIDIA RTX A6000")[1]
    assert json.loads(cli(capsys, "devices", "L4", "--json")[1])["peaks"][0]["peak_gb_per_s"] == 300


@pytest.mark.parametrize(("free", "copied"), [(2**40, 2**29), (2**30, 2**28)])
def test_a_copy_counts_bytes_read_and_written_and_fits_in_free_memory(monkeypatch, free, copied):
    def benchmark(fn, **_):
        assert fn().nbytes == copied
        return Timing(samples=(0.5, 0.5, 9))

    monkeypatch.setattr(memory_copy, "benchmark", benchmark)
    monkeypatch.setattr(memory_copy, "free_bytes", lambda device: free)
    assert memory_copy.copy_gb_per_s(CPU) == pytest.approx((copied + copied) / 0.5 / 1e9)


def test_a_copy_on_the_cpu_draws_no_random_number():
    state = torch.get_rng_state()
    assert memory_copy.copy_gb_per_s(CPU) > 0
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
def test_nvml_gives_the_tables_figure():
    identity = identify(GPU)
    found, expected = peak_bandwidth(GPU, identity), listed_bandwidth(identity)
    if expected.gb_per_s is None or table.is_mig_slice(identity.name):
        pytest.skip("needs a whole card of the table")
    assert found.source.startswith("NVML"), found
    assert found.gb_per_s == pytest.approx(expected.gb_per_s, rel=0.03)  # datasheets round


@pytest.mark.gpu
def test_a_copy_reaches_most_of_the_peak_and_gives_its_memory_back():
    peak = peak_bandwidth(GPU, identify(GPU)).gb_per_s
    before = torch.cuda.memory_allocated(GPU)
    assert 0.6 * peak < memory_copy.copy_gb_per_s(GPU) < peak
    assert torch.cuda.memory_allocated(GPU) <= before
