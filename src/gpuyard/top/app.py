"""The live view's screen and keys."""

from collections import deque
from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.coordinate import Coordinate
from textual.widgets import DataTable, Footer, Static

from gpuyard.host.occupants import Occupancy
from gpuyard.metrics.monitor import MonitorState
from gpuyard.metrics.sampler import Sample
from gpuyard.profile.verdict import Verdict, verdicts_of
from gpuyard.status.cells import DEVICE_COLUMNS
from gpuyard.top import panels
from gpuyard.ui.terminal import plain

_REMEMBERED = 600  # samples of each device
_LOOK_S = 0.1


class Top(App[None]):
    """A table of devices, and below it the chosen one in detail."""

    CSS = """
    #title { height: 1; background: $primary-background; text-wrap: nowrap; }
    #devices { height: auto; max-height: 34%; overflow-x: hidden; scrollbar-size-vertical: 1; }
    #health { height: auto; max-height: 3; display: none; }
    #queue { height: 1; display: none; }
    #slots { height: auto; }
    #chart { height: 1fr; min-height: 3; }
    #advice { height: 3; }
    #occupants { height: 20%; scrollbar-size-vertical: 1; }
    """
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "move(1)", "Device", key_display="↑↓"),
        Binding("k", "move(-1)", show=False),
        Binding("b", "next_busy", "Next busy"),
        Binding("c", "next_chart", "Chart"),
        Binding("s", "all_slots", "All slots"),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(
        self, host: str, state: Callable[[], MonitorState], occupancy: Occupancy, interval_s: float
    ) -> None:
        super().__init__()
        self._host, self._state, self._interval_s = host, state, interval_s
        self._occupancy = occupancy
        self._shown: MonitorState | None = None
        self._sample: Sample | None = None
        self._verdicts: dict[str, Verdict] = {}
        self._past: dict[tuple[str, str | None], deque[panels.Trace | None]] = {}
        self._chart, self._all_slots = 0, False
        self._table: DataTable[Text] = DataTable(id="devices", cursor_type="row", cell_padding=0)
        names = ("title", "health", "queue", "slots", "chart", "advice", "processes")
        self._panels = {name: Static(id=name, markup=False) for name in names}

    def compose(self) -> ComposeResult:
        title, *details, processes = self._panels.values()
        yield from (title, self._table, *details)
        yield VerticalScroll(processes, id="occupants")
        yield Footer()

    def on_mount(self) -> None:
        for position, (head, width) in enumerate(DEVICE_COLUMNS.items()):
            self._table.add_column(head if position < 2 else head.rjust(width), width=width)
        self._table.add_column("  Verdict", width=16)
        self.set_interval(_LOOK_S, self._look)

    def on_resize(self) -> None:
        self.call_after_refresh(self._show_chosen)

    def on_data_table_row_highlighted(self) -> None:
        self._show_chosen()

    def action_move(self, rows: int) -> None:
        self._table.move_cursor(row=max(0, self._table.cursor_row + rows))

    def action_next_busy(self) -> None:
        seen = self._sample.observations if self._sample else ()
        busy = [
            row for row, one in enumerate(seen) if self._occupancy.on(one.device, one.processes)
        ]
        if busy:
            self._table.move_cursor(
                row=min(busy, key=lambda row: (row <= self._table.cursor_row, row))
            )

    def action_next_chart(self) -> None:
        self._chart = (self._chart + 1) % len(panels.CHARTS)
        self._show_chosen()

    def action_all_slots(self) -> None:
        self._all_slots = not self._all_slots
        self._panels["chart"].display = not self._all_slots
        self._show_chosen()
        self.call_after_refresh(self._show_chosen)

    def _look(self) -> None:
        state = self._state()
        if state is self._shown:
            return
        self._shown = state
        remark = (f"  {plain(state.remark or '')}", "bold yellow")
        self._panels["title"].update(Text.assemble((f"gpuyard  {self._host}", "bold"), remark))
        if state.sample is None:  # old values must not pass for fresh ones
            self._sample = None
            self._table.clear()
            for name in ("health", "queue", "slots", "chart", "advice", "processes"):
                self._panels[name].update("")
        elif state.sample is not self._sample:
            self._take(state.sample)

    def _take(self, sample: Sample) -> None:
        gap: list[None] = [] if self._sample else [None]
        self._sample, self._verdicts = sample, verdicts_of(sample.observations)
        self._occupancy.refresh()
        queue = panels.queue_panel(self._occupancy.leases)
        self._panels["queue"].update(queue)
        self._panels["queue"].display = bool(queue)
        past, self._past = self._past, {}
        rows = []
        for seen in sample.observations:
            key = (seen.device.label, seen.device.uuid)
            self._past[key] = past.get(key) or deque(maxlen=_REMEMBERED)
            self._past[key].extend([*gap, panels.trace_of(seen.reading)])
            rows.append(panels.device_row(seen, self._verdicts[seen.device.label]))
        if len(rows) != self._table.row_count:
            cursor = self._table.cursor_row
            self._table.clear().add_rows(rows)
            self._table.move_cursor(row=cursor)
            self.call_after_refresh(self._show_chosen)
        for row, cells in enumerate(rows):
            for column, cell in enumerate(cells):
                if self._table.get_cell_at(Coordinate(row, column)) != cell:
                    self._table.update_cell_at(Coordinate(row, column), cell)
        self._show_chosen()

    def _show_chosen(self) -> None:
        if not (sample := self._sample) or not sample.observations:
            return
        seen = sample.observations[min(self._table.cursor_row, len(sample.observations) - 1)]
        device, chart = seen.device, self._panels["chart"]
        past = self._past[device.label, device.uuid]
        chart.update(panels.chart_panel(seen, past, self._chart, chart.size, self._interval_s))
        health = panels.health_panel(sample, device.gpu.index)
        self._panels["health"].update(health)
        self._panels["health"].display = bool(health)
        only = None if self._all_slots else device.gpu.index
        self._panels["slots"].update(panels.slots_panel(sample, self._verdicts, only))
        advice = panels.advice_panel(seen, self._verdicts[device.label], self._occupancy.leases)
        self._panels["advice"].update(advice)
        self._panels["processes"].update(panels.job_panel(sample, seen, self._occupancy))
