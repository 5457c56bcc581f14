"""`mfu-monitor devices` prints the device table, or one device with the sources of its figures."""

import dataclasses
from typing import Annotated

import typer

from mfu_monitor.cli.output import Json, print_json, print_lines, print_table
from mfu_monitor.hardware import table as device_table
from mfu_monitor.schema.precisions import PRECISIONS, precision_name
from mfu_monitor.text import number, table

_LISTED = ("bf16", "fp16", "tf32", "fp32", "fp8")


def devices(
    name: Annotated[
        str | None,
        typer.Argument(
            help='A device name, or "cuda:0" or "cpu" for one of this machine, to see its sources.'
        ),
    ] = None,
    dtype: Annotated[str | None, typer.Option(help=f"Only this one of {', '.join(PRECISIONS)}.")] = None,
    sm_count: Annotated[
        int | None, typer.Option(min=1, help="Visible SMs, for a MIG slice or partition.")
    ] = None,
    json: Json = False,
) -> None:
    """Show theoretical dense peaks and matmul measurements, in TFLOP/s, and peak memory bandwidth."""
    wanted = (precision_name(dtype),) if dtype else None
    if name is not None:
        _show_one(name, wanted or PRECISIONS, sm_count, json)
    elif json:
        print_json({"devices": [dataclasses.asdict(row) for row in device_table.rows()]})
    else:
        _show_all(wanted or _LISTED)


def _show_all(precisions: tuple[str, ...]) -> None:
    def cells(row: device_table.Row) -> list[str]:
        mamf = row.mamf(precisions[0])
        figures = [*(row.tflops.get(precision) for precision in precisions), mamf.tflops if mamf else None]
        name = f"{row.name} *" if row.confidence == "derived" else row.name
        bandwidths = " or ".join(f"{memory.gb_per_s:g}" for memory in row.memory)
        return [name, *("-" if f is None else f"{f:g}" for f in figures), bandwidths or "-"]

    print_table(["device", *precisions, f"MAMF {precisions[0]}", "GB/s"], map(cells, device_table.rows()))
    print("\nDense TFLOP/s, and peak memory bandwidth. * is derived rather than published.")
    print("For sources: mfu-monitor devices NAME")


def _show_one(name: str, precisions: tuple[str, ...], sm_count: int | None, json: bool) -> None:
    from mfu_monitor.hardware.peaks import device_peak

    peaks = [device_peak(name, precision, sm_count=sm_count) for precision in precisions]
    known = [peak for peak in peaks if peak.theoretical_tflops or peak.mamf_tflops]
    if not known:
        raise ValueError(f"{peaks[0].theoretical_source}; `mfu-monitor devices` lists what is known")
    device = known[0].device
    row = device_table.match(device).row
    if json:
        details = {"table": dataclasses.asdict(row)} if row else {}
        print_json({"device": device, "peaks": [dataclasses.asdict(peak) for peak in known], **details})
        return
    fields = [("device", device)]
    for peak in known:
        if peak.theoretical_tflops:
            source = "" if row else f"; {peak.theoretical_source}"
            fields.append((f"{peak.dtype} peak", f"{peak.theoretical_tflops:g} TFLOP/s{source}"))
        if peak.mamf_tflops:
            fields.append((f"{peak.dtype} MAMF", f"{number(peak.mamf_tflops)} TFLOP/s; {peak.mamf_source}"))
    gb_per_s, source = known[0].peak_gb_per_s, known[0].peak_gb_per_s_source
    fields.append(("memory peak", f"{number(gb_per_s)} GB/s; {source}" if gb_per_s else source))
    if row:
        fields.append(("confidence", row.confidence))
        if row.note:
            fields.append(("note", row.note))
        fields += [("peak source", source) for source in row.sources]
        fields += [("memory source", memory.source) for memory in row.memory if memory.source]
        fields += [
            (f"{m.dtype} {m.method}", f"{m.tflops:g} TFLOP/s at {m.shape}, {m.software}; {m.source}")
            for m in row.measurements
            if m.dtype in precisions
        ]
    print_lines(*table(fields, left=2))
