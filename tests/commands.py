import json

from typer.testing import CliRunner

from headwise.cli import app


def run(command, status=0):
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(command, status=0):
    return json.loads(run(f"{command} --json", status).stdout)
