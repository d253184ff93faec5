"""How a report's figures are put into words, the same on a terminal and on a page."""

from lowbit.bundle.report import Report


def figure(value: float | None, style: str = ".3g") -> str:
    return "-" if value is None else format(value, style)


def percent(fraction: float | None) -> str:
    return figure(fraction, ".1%")


def describe_evidence(report: Report) -> str:
    if report.measured_on == "nothing":
        return "The error was not measured."
    if report.measured_on == "made-up":
        return (
            f"Measured against the source model on {report.samples} MADE-UP inputs. Real data may fare"
            " differently: pass --calibration for figures that you can rely on."
        )
    budget = "" if report.max_error is None else f" The budget was {report.max_error:g}."
    return f"Measured against the source model on {report.samples} held-back calibration samples.{budget}"
