"""The workflows in .github, which no test can run."""

from pathlib import Path

from tests.interop.deploy.tools import needs, output


@needs("actionlint")
def test_actionlint_finds_no_mistake():
    workflows = sorted(Path(__file__).parents[2].glob(".github/workflows/*.yml"))
    assert workflows
    assert output("actionlint", *workflows) == ""
