"""`lmkiln inspect`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from lmkiln.cli.flags import ArtifactPath, Json
from lmkiln.errors import UsageError


def inspect(
    artifact: ArtifactPath,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write one self-contained page.")] = None,
    as_json: Json = False,
) -> None:
    """Describe an artifact and its plans."""
    from lmkiln.artifacts.reader import Artifact
    from lmkiln.reports import summary
    from lmkiln.reports.html import as_html

    if report and report.suffix.lower() not in (".html", ".htm"):  # a slip should not overwrite another kind of file
        raise UsageError(f"--report takes the name of an .html file, not {report}.")
    opened = Artifact(artifact)
    opened.check_sizes()
    if report:
        if report.resolve().is_relative_to(artifact.resolve()):
            raise UsageError(f"Put the report outside {artifact}, which holds only what its manifest lists.")
        try:
            report.write_text(as_html(opened), "utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"Cannot write {report}: {error.strerror}.") from error
    print(json.dumps(summary.as_json(opened), indent=2) if as_json else summary.as_text(opened, with_ops=True))
