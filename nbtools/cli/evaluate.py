"""`nbtools evaluate`: compare a saved model with its reference on the user's data."""

from __future__ import annotations

from nbtools.base.errors import Error
from nbtools.cli.outputs import validate_output_file
from nbtools.data.datasets import read_dataset
from nbtools.session import opening
from nbtools.session.report import check_destination


def run(
    model: str,
    data: str,
    reference: str | None,
    input_column: str | None,
    label_column: str | None,
    no_labels: bool,
    batch_size: int,
    output: str | None,
    overwrite: bool,
) -> bool:
    """Print the evaluation. It has no budget to fail, so only an error gives another exit code than 0."""
    if output is not None:
        check_destination(validate_output_file(output, "report.html"))
    session = opening.load(model)
    if session.task.input_kind is None:
        raise Error(f"{model} does not say how to preprocess {data}. Name a saved folder, or use s.evaluate on arrays.")
    given: object = data
    labels: object = False if no_labels else label_column
    if input_column:
        given = read_dataset(data, input_column=input_column, label_column=label_column)
        labels = False if no_labels else None
    try:
        evaluation = session.evaluate(given, labels, reference=reference, batch_size=batch_size)
    except Error as error:
        raise Error(str(error).replace("labels=False", "--no-labels")) from error
    print(evaluation)
    if output is not None:
        print(f"Wrote {session.report(output, parity=False, evaluation=evaluation, overwrite=overwrite)}")
    return True
