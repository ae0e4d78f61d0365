"""Export of a schedule as a CSV table and a Gantt chart."""

import colorsys
import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rlx_envs.jobshop.time_constraints import TimeConstraints

_TEXT_COLOR, _GRID_COLOR, _DOWNTIME_COLOR = "#222222", "#dddddd", "#777777"
_SCHEDULE_COLUMNS = ("job", "operation", "machine", "start", "end", "duration")
_CONSTRAINT_COLUMNS = ("release", "fixed_start", "down_from", "down_until", "now")
_GOLDEN_RATIO = 0.618  # as a hue increment, keeps the colors of any number of jobs distinct


class Timetable(NamedTuple):
    """A schedule on the host. Each row is (job, operation, machine, start, duration)."""

    dispatched: np.ndarray
    candidates: np.ndarray  # the legal next operations
    machines: int
    bound: int  # a lower bound on the makespan, exact for a complete schedule
    constraints: TimeConstraints | None = None


def write_result(table: Timetable, stem: Path, assignments: np.ndarray | None = None) -> list[Path]:
    """Write `table` to `{stem}.csv` and as a Gantt chart to `{stem}.png`. Return the paths.

    With `assignments`, also write `{stem}.instance.csv`; see `write_instance_csv`.
    """
    paths = [Path(f"{stem}.csv"), Path(f"{stem}.png")]
    write_csv(table, paths[0])
    draw_gantt_chart(table, width=1600).save(paths[1])
    if assignments is not None:
        paths.append(Path(f"{stem}.instance.csv"))
        write_instance_csv(table, assignments, paths[2])
    return paths


def write_csv(table: Timetable, path: Path) -> None:
    """Write one row per dispatched operation to `path`, with zero-based indices."""
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_SCHEDULE_COLUMNS)
        for *indices, start, duration in table.dispatched.tolist():
            writer.writerow([*indices, start, start + duration, duration])


def write_instance_csv(table: Timetable, assignments: np.ndarray, path: Path) -> None:
    """Write the whole instance with the schedule's times, as a table to edit for re-planning.

    `assignments` has a row (job, operation, machine, duration) for each eligible machine.
    """
    starts = {tuple(indices): start for *indices, start, _ in table.dispatched.tolist()}
    constraints, rows = table.constraints, []
    for job, operation, machine, duration in assignments.tolist():
        row = {"job": job, "operation": operation, "machine": machine, "duration": duration}
        if constraints is not None and constraints.release[job, operation]:
            row["release"] = constraints.release[job, operation]
        if (start := starts.get((job, operation, machine))) is not None:
            row |= {"start": start, "end": start + duration}
            if _is_fixed(table, job, operation):
                row["fixed_start"] = start
        rows.append(row)
    if constraints is not None and constraints.now:
        rows[0]["now"] = int(constraints.now)
    used_machines = set(assignments[:, 2].tolist())
    rows += [
        {"machine": machine, "down_from": start, "down_until": end}
        for machine, start, end in _list_downtime(table)
        if machine in used_machines
    ]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, _SCHEDULE_COLUMNS + _CONSTRAINT_COLUMNS)
        writer.writeheader()
        writer.writerows(rows)


def _is_fixed(table: Timetable, job: int, operation: int) -> bool:
    constraints = table.constraints
    return constraints is not None and bool(constraints.fixed_start[job, operation] >= 0)


def _list_downtime(table: Timetable) -> list[list[int]]:
    """Return the rows (machine, start, end) without padding."""
    rows = [] if table.constraints is None else table.constraints.downtime.tolist()
    return [[machine, start, end] for machine, start, end in rows if start < end]


def draw_gantt_chart(table: Timetable, width: int) -> Image.Image:
    """Draw a row per machine and a bar per operation. Legal next operations are outlined.

    Downtime is gray, fixed operations have a dark border, and a vertical line marks `now`.
    """
    from matplotlib.ticker import MaxNLocator  # deferred: training does not need matplotlib

    machines, bound, em = table.machines, table.bound, width // 80
    left, top, row_height, horizon = 7 * em, 3 * em, 2 * em, max(int(bound), 1)
    bottom = top + machines * row_height
    image = Image.new("RGB", (width, bottom + 2 * em), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(em)

    def to_pixel(time: float) -> float:
        return left + (width - left - 3 * em) * float(time) / horizon

    def draw_bar(job: int, machine: int, start: int, duration: int, **style: str | int) -> None:
        y, begin, end = top + machine * row_height, to_pixel(start), to_pixel(start + duration)
        draw.rectangle((begin, y + 2, end, y + row_height - 2), **style)  # type: ignore[arg-type]
        if end - begin > 0.6 * em * len(str(job)):
            draw.text(((begin + end) / 2, y + em), str(job), _TEXT_COLOR, font, "mm")

    title = "makespan at least" if len(table.candidates) else "makespan"
    draw.text((left, top / 2), f"Jobs on each machine: {title} {bound}", _TEXT_COLOR, font, "lm")
    for tick in MaxNLocator(steps=[1, 2, 5], integer=True).tick_values(0, horizon):
        if 0 <= tick <= horizon:
            draw.line((to_pixel(tick), top, to_pixel(tick), bottom), _GRID_COLOR)
            draw.text((to_pixel(tick), bottom + em), f"{tick:.0f}", _TEXT_COLOR, font, "mm")
    for machine in range(machines):
        draw.text(
            (left - em / 2, top + machine * row_height + em),
            f"machine {machine}",
            _TEXT_COLOR,
            font,
            "rm",
        )
    for machine, start, end in _list_downtime(table):
        if start < horizon:
            y, right = top + machine * row_height, to_pixel(min(end, horizon))
            draw.rectangle((to_pixel(start), y + 2, right, y + row_height - 2), _DOWNTIME_COLOR)
    for job, operation, *placement in table.dispatched.tolist():
        outline = _TEXT_COLOR if _is_fixed(table, job, operation) else "white"
        draw_bar(job, *placement, fill=_get_job_color(job), outline=outline)
    if table.constraints is not None and (now := int(table.constraints.now)):
        draw.line((to_pixel(now), top, to_pixel(now), bottom), _TEXT_COLOR, 2)
        draw.text((to_pixel(now), top), "now", _TEXT_COLOR, font, "md")
    for job, _, *placement in table.candidates.tolist():
        draw_bar(job, *placement, outline=_TEXT_COLOR)
    return image


def _get_job_color(job: int) -> str:
    channels = colorsys.hls_to_rgb(job * _GOLDEN_RATIO % 1, (0.62, 0.8)[job % 2], 0.65)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
