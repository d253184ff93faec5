"""``lowbit eval``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option


def eval(
    bundle: Annotated[Path, Argument(metavar="BUNDLE", help="A .lowbit file.")],
    source: Annotated[str, Option(metavar="MODEL", help="The model that the bundle was compiled from.")],
    data: Annotated[
        Path,
        Option(
            "--data",
            metavar="DATA",
            help="Sample inputs: an .npz or .npy file, a folder of those, a text file, or a folder"
            " of images.",
        ),
    ],
    max_error: Annotated[
        float | None, Option(metavar="E", help="Fail if an output's relative error is over E, such as 0.03.")
    ] = None,
    min_agreement: Annotated[
        float | None,
        Option(
            metavar="A",
            help="Fail unless the bundle picks the same class as the source for this share of"
            " the samples, such as 0.99.",
        ),
    ] = None,
    min_cosine: Annotated[
        float | None,
        Option(
            metavar="C",
            help="Fail if the mean cosine similarity of an output to the source's is under C, such as 0.999.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Compare a bundle with its source model on your own data.

    The exit status is 1 if the bundle misses a limit, or if there are too few samples to tell.
    """
    import msgspec

    from lowbit.cli.display import console, print_table
    from lowbit.compiler.evaluation import evaluate
    from lowbit.compiler.options import Options, flag
    from lowbit.compiler.verification.limits import Limits
    from lowbit.report import text

    limits = Limits(**Options(max_error=max_error, min_agreement=min_agreement, min_cosine=min_cosine).limits)
    result = evaluate(bundle, source, data, limits)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(result)).decode())
    else:
        console().print(f"{bundle} against {source}, on {result.samples} distinct samples", soft_wrap=True)
        print_table(text.OUTPUT_HEADINGS, map(text.output_cells, result.outputs))
        verdicts = [
            (
                f"{flag(each.option)} {limits.given[each.option]:g}",
                each.output,
                f"{'met' if each.excess <= 1 else 'NOT MET'}: {each.finding}",
            )
            for each in result.checks
        ]
        print_table(("Limit", "Output", "Result"), verdicts)
    if not result.passed:
        raise Exit(1)
