import csv
import json
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor import MonitorWarning, device_peak
from mfu_monitor.hardware import calibration, cpu, table
from mfu_monitor.hardware.devices import Identity, identify
from mfu_monitor.hardware.mamf.quick_mamf import measure_quickly
from tests.support.helpers import FIXTURES, cli, ids, monitored, tiny_net

NAMES = list(csv.reader((FIXTURES / "device_names.csv").read_text().splitlines()))[1:]
UNSET = {"peak_tflops": None, "mamf_tflops": None}


def test_every_reported_name_finds_its_own_row_or_none():
    found = [[name, getattr(table.match(name).row, "name", "")] for name, _ in NAMES]
    assert found == NAMES


@pytest.mark.parametrize(
    ("name", "tflops"),
    {
        "L4": 121,
        "L40": 181.05,
        "L40S": 362.05,
        "A10": 125,
        "A10G": 70,
        "A100": None,
        "A1000": None,
        "H20": 148,
        "H200": 989.4,
        "B300": 2250,
        "GB300": 2500,
        "AMD Instinct MI250X": 191.5,
        " nvidia h100 80gb hbm3 ": 989.4,
    }.items(),
)
def test_near_misses(name, tflops):
    assert device_peak(name, torch.bfloat16).theoretical_tflops == tflops


@given(
    st.sampled_from([name for name, device in NAMES if device]),
    st.sampled_from(["Laptop GPU", "Mobile", "8Q"]),
)
def test_an_unknown_suffix_is_an_unknown_device(name, suffix):
    assert device_peak(f"{name} {suffix}").theoretical_tflops is None


def test_every_row_is_sourced_and_no_measurement_beats_its_peak():
    for row in table.rows():
        assert row.sources and row.tflops
        assert all(m.source and m.tflops < row.tflops[m.dtype] for m in row.measurements)


def test_every_nvidia_and_amd_card_has_an_fp32_peak():
    cards = [row for row in table.rows() if row.vendor in ("NVIDIA", "AMD")]
    assert cards and [row.name for row in cards if "fp32" not in row.tflops] == []


@pytest.mark.parametrize(
    ("name", "sms", "boost_ghz", "fp32_lanes", "fp16_per_sm"),
    [
        ("Tesla P100-SXM2-16GB", 56, 1.48, 64, 256),
        ("Tesla P100-PCIE-16GB", 56, 1.3, 64, 256),
        ("NVIDIA A800-SXM4-80GB", 108, 1.41, 64, 2048),
        ("NVIDIA RTX A4000", 48, 1.56, 128, 1024),
        ("NVIDIA RTX A4500", 56, 1.65, 128, 1024),
        ("NVIDIA RTX 4000 Ada Generation", 48, 2.175, 128, 1024),
        ("NVIDIA RTX 5000 Ada Generation", 100, 2.55, 128, 1024),
        ("NVIDIA L20", 92, 2.52, 128, 512),
        ("NVIDIA GeForce RTX 3060", 28, 1.777, 128, 512),
        ("NVIDIA GeForce RTX 4080 SUPER", 80, 2.55, 128, 512),
        ("NVIDIA GeForce RTX 5070 Ti", 70, 2.452, 128, 512),
    ],
)
def test_peaks_follow_from_sms_and_clock(name, sms, boost_ghz, fp32_lanes, fp16_per_sm):
    peaks = [device_peak(name, dtype).theoretical_tflops for dtype in ("fp32", "fp16")]
    per_cycle = [2 * fp32_lanes * sms, fp16_per_sm * sms]
    assert peaks == pytest.approx([flops * boost_ghz / 1000 for flops in per_cycle], rel=0.01)


def test_dtypes():
    dtypes = (torch.float16, torch.float32, "TF32", torch.float8_e5m2)
    assert [device_peak("NVIDIA H200", d).theoretical_tflops for d in dtypes] == [989.4, 67, 494.7, 1978.9]
    turing = device_peak("Tesla T4", torch.bfloat16)
    assert turing.theoretical_tflops is None and "no bf16 peak" in turing.theoretical_source
    with pytest.raises(ValueError, match="unknown dtype"):
        device_peak("Tesla T4", torch.bool)


def test_mamf_is_a_mean_and_never_the_burst_figure():
    peak = device_peak("NVIDIA B200")
    assert peak.mamf_tflops == 1745 and "mean, stas00/ml-engineering" in peak.mamf_source


@pytest.mark.parametrize(
    ("name", "units", "tflops"),
    [
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 14, 312 * 14 / 108),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60, 989.4 * 60 / 132),
        ("NVIDIA A30 MIG 1g.6gb", 14, 165 / 4),
        ("AMD Instinct MI300X", 38, 1307.4 / 8),
        ("AMD Instinct Mi325X VF", 152, 1307.4 / 2),
        ("AMD Instinct MI250X/MI250", 110, 191.5),
        ("AMD Instinct MI250X / MI250", 104, 181),
        ("Intel(R) Data Center GPU Max 1550", 56, 419.4 * 56 / 64),
    ],
)
def test_slices_and_shared_names_go_by_their_units(name, units, tflops):
    peak = device_peak(name, sm_count=units)
    assert peak.theoretical_tflops == pytest.approx(tflops)
    assert peak.mamf_tflops is None


def test_the_peak_is_of_the_device_asked_for(monkeypatch):
    cards = [("NVIDIA H100 NVL", 132), ("NVIDIA A100-SXM4-80GB", 108), ("NVIDIA H200 MIG 3g.71gb", 60)]
    cards = [SimpleNamespace(name=name, multi_processor_count=units) for name, units in cards]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    found = [device_peak(torch.device("cuda", index)).theoretical_tflops for index in range(3)]
    assert found == pytest.approx([835.5, 312, 989.4 * 60 / 132])


@pytest.fixture
def mac(monkeypatch):
    """An M2 Pro, as the system and torch describe it."""
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform="darwin"))
    sysctl = SimpleNamespace(run=lambda command, **_: SimpleNamespace(stdout="Apple M2 Pro\n"))
    monkeypatch.setattr(cpu, "subprocess", sysctl)
    monkeypatch.setattr(cpu, "processor", cpu.processor.__wrapped__)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M2 Pro", raising=False)
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 19, raising=False)


def test_a_mac_is_named_after_its_chip(mac, monkeypatch):
    assert identify(torch.device("cpu")).name == "Apple M2 Pro"
    assert identify(torch.device("mps")) == Identity("mps", "Apple M2 Pro GPU", 19)
    monkeypatch.delattr(torch.backends.mps, "get_name")  # as in torch 2.6
    assert device_peak("mps").device == "Apple M2 Pro GPU"


def test_a_machine_without_mps_says_so(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ValueError, match="no device 'mps'"):
        device_peak("mps")


@pytest.mark.parametrize("name", ["NVIDIA H100 80GB HBM3", "NVIDIA H200"])
def test_400_tflops_on_hopper_is_40_percent(name, pretend_device, clock):
    pretend_device(name)
    net = tiny_net().bfloat16()
    rows, _ = monitored(
        net, [ids()] * 3, lambda b: (net(b), clock.advance(1)), flops_per_batch=400e12, **UNSET
    )
    assert rows.values("perf/mfu") == pytest.approx([400 / 989.4] * 3)
    assert rows.values("perf/mamfu") == pytest.approx([400 / 794.5] * 3)


def test_an_unknown_device_has_mamfu_but_no_mfu_and_one_warning(pretend_device):
    pretend_device("Acme Z9000")
    net = tiny_net()
    with pytest.warns(MonitorWarning) as caught:
        rows, summary = monitored(net, [ids()] * 4, net, **UNSET)
    assert len(caught) == 1 and "peak_tflops=" in str(caught[0].message)
    assert [len(rows.values(f"perf/{key}")) for key in ("mfu", "mamfu", "tflops", "tokens_per_s")] == [
        0,
        4,
        4,
        4,
    ]
    assert "not in the device table" in str(summary)


def mixed_step(pretend_device, clock, rows_in_fp64):
    """One second with 10,000 rows of a product in bf16, and some more in fp64, for which an L4 has no peak."""
    pretend_device("NVIDIA L4")

    def step(_):
        for rows, dtype in ((10_000, torch.bfloat16), (rows_in_fp64, torch.float64)):
            torch.ones(rows, 2, dtype=dtype) @ torch.ones(2, 2, dtype=dtype)
        clock.advance(1)

    rows, summary = monitored(torch.nn.Linear(1, 1).bfloat16(), [None] * 3, step, peak_tflops=None)
    return rows.values("perf/mfu"), summary.warnings


@pytest.mark.filterwarnings("ignore::mfu_monitor.MonitorWarning")
@pytest.mark.parametrize(("extra", "said"), [(1, []), (2, ["0.02%"]), (100, ["0.99%"])])
def test_a_trifle_without_a_peak_counts_as_the_main_dtype(pretend_device, clock, extra, said):
    mfu, warnings = mixed_step(pretend_device, clock, extra)
    assert mfu == pytest.approx([(10_000 + extra) * 8 / 121e12] * 3, rel=1e-9, abs=0)
    assert [warning.split(",")[0] for warning in warnings] == [
        f"MFU is approximate: the {share} of FLOPs in fp64 count as bf16" for share in said
    ]


def test_more_than_a_trifle_without_a_peak_has_no_mfu(pretend_device, clock):
    with pytest.warns(MonitorWarning, match="MFU is not logged: .*no fp64 peak"):
        mfu, warnings = mixed_step(pretend_device, clock, 500)
    assert mfu == [] and len(warnings) == 1


def test_mfu_above_100_percent_is_flagged_and_not_clipped(clock):
    with pytest.warns(MonitorWarning, match="MFU is above 100%.*peak_tflops"):
        rows, _ = monitored(
            tiny_net(), [ids()], lambda _: clock.advance(1), flops_per_batch=3e12, peak_tflops=2
        )
    assert rows.values("perf/mfu") == [1.5]


@pytest.mark.parametrize(
    ("flags", "dtype", "per_cycle"),
    [({"avx2"}, "fp32", 32), ({"avx512f"}, "fp64", 32), ({"avx512f", "amx_bf16"}, "bf16", 1024)],
)
def test_cpu_estimate(monkeypatch, flags, dtype, per_cycle):
    monkeypatch.setattr(
        cpu, "processor", lambda: cpu.Processor(name="x", cores=8, ghz=2.5, flags=frozenset(flags))
    )
    tflops, source = cpu.estimate(8, dtype)
    assert tflops == pytest.approx(8 * 2.5e9 * per_cycle / 1e12) and source.startswith("estimate")


def test_a_cpu_is_measured_once_and_its_peak_is_never_below_that(home, monkeypatch):
    monkeypatch.setattr("mfu_monitor.hardware.mamf.quick_mamf.RETRY_S", 30)  # outlasts a busy machine
    monkeypatch.setattr(
        cpu, "processor", lambda: cpu.Processor(name="x", cores=1, ghz=0.001, flags=frozenset())
    )
    net = tiny_net()
    assert device_peak("cpu", torch.float32).mamf_tflops is None
    first = monitored(net, [ids()], net, **UNSET)[1].peaks[0]
    assert first.theoretical_tflops >= first.mamf_tflops > 0
    assert "estimate" in first.theoretical_source and "quick measurement" in first.mamf_source
    assert monitored(net, [ids()], net, **UNSET)[1].peaks[0] == first == device_peak("cpu", torch.float32)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_the_quick_measurement_is_short_and_draws_no_random_number(dtype, monkeypatch):
    monkeypatch.setattr("mfu_monitor.hardware.mamf.quick_mamf.RETRY_S", 0)  # what a busy machine adds
    device = torch.device("cpu")
    state = torch.get_rng_state()
    start = time.process_time()
    measured = measure_quickly(device, identify(device), dtype)
    assert time.process_time() - start < 2 * torch.get_num_threads()
    assert torch.equal(state, torch.get_rng_state())
    assert measured.burst_tflops >= measured.mamf_tflops > 0


def saved(content):
    path = calibration.path_for("Acme Z9000", 12, "bf16", calibration.software())
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    return path, Identity("cuda", "Acme Z9000", 12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_calibration_opens(home, encoding):
    text = (FIXTURES / "calibration_v1.json").read_text().replace("\n", "\r\n")
    loaded = calibration.load(saved(text.encode(encoding))[1], "bf16")
    assert (loaded.mamf_tflops, loaded.burst_tflops, loaded.shape) == (650.0, 900.0, "4224x4096x8192")


@pytest.mark.parametrize(
    "damage", [b"", b'{"format": "mfu-monitor-cal', b"[1]", b"\xff\xfe\xfd", b" " * 2**21]
)
def test_a_damaged_calibration_is_set_aside(home, damage):
    path, identity = saved(damage)
    with pytest.warns(MonitorWarning, match="set aside"):
        assert calibration.load(identity, "bf16") is None
    assert [file.read_bytes() for file in path.parent.glob("*.damaged")] == [damage]


def test_a_newer_calibration_is_left_where_it_is(home):
    path, identity = saved(b'{"format": "mfu-monitor-calibration", "version": 99}')
    with pytest.warns(MonitorWarning, match="newer mfu-monitor"):
        assert calibration.load(identity, "bf16") is None
    assert path.exists()


@pytest.mark.parametrize(
    "line",
    [
        "devices H100",
        "devices h100-sxm5-80gb",
        "flops gpt2 --seq-len 8 --tokens-per-s 5 --device H100",
    ],
)
def test_an_ambiguous_name_is_refused_with_its_candidates(capsys, line):
    status, out, err = cli(capsys, *line.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "(similar names: H100 SXM, H100 PCIe, H100 NVL)" in err


def test_a_name_like_no_other_has_no_candidates():
    for name in ("NVIDIA A16", "AMD Radeon Graphics", ""):
        assert device_peak(name).theoretical_source == f"{name!r} is not in the device table"


def test_devices_command(capsys):
    status, out, _ = cli(capsys, "devices")
    assert status == 0 and any(line.split()[:3] == ["H100", "SXM", "989.4"] for line in out.splitlines())
    assert len(json.loads(cli(capsys, "devices", "--json")[1])["devices"]) == len({d for _, d in NAMES if d})
    one = json.loads(cli(capsys, "devices", "NVIDIA L40S", "--dtype", "fp8", "--json")[1])
    assert [peak["theoretical_tflops"] for peak in one["peaks"]] == [733]
