"""`lmkiln doctor`."""

import dataclasses
import json

from lmkiln.cli.flags import Json
from lmkiln.errors import UsageError


def doctor(as_json: Json = False) -> None:
    """Show what this machine can build and run, and what to install."""
    try:
        from lmkiln.reports.doctor import as_text, diagnose
    except (ImportError, OSError) as error:
        raise UsageError(f"A library that lmkiln needs does not load: {error}. `pip check` may say why.") from error

    found = diagnose()
    print(json.dumps(dataclasses.asdict(found), indent=2) if as_json else as_text(found))
