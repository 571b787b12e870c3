import json

import pytest
from click.testing import CliRunner

from rlvram.cli.main import rlvram


@pytest.fixture
def cli():
    """Runs the command in this process, and returns its JSON, or with `text` its output."""

    def run(*arguments, exit_code=0, text=False):
        words = [*map(str, arguments), *([] if text else ["--json"])]
        result = CliRunner().invoke(rlvram, words, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        if exit_code:
            return result.stderr
        return result.output if text else json.loads(result.stdout)

    return run
