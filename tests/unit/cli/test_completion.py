import shutil
import subprocess

import pytest

from skidway.broker.commands.main import build_command
from skidway.client.cli.app import run


def script(shell, capsys):
    assert run(build_command(), ["completion", shell]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_a_script_knows_the_commands_of_client_and_broker(shell, capsys):
    text = script(shell, capsys)
    assert [word for word in ("truncate", "key-field", "data-dir") if word not in text] == []


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_options_and_choices(capsys, tmp_path):
    (tmp_path / "script").write_text(script("bash", capsys))
    press_tab = """
        source ./script
        for line in 'top' 'topic trun' 'consume t --for' 'consume t --format p'; do
            COMP_WORDS=(skidway $line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            $(complete -p skidway | sed -E 's/.*-F ([^ ]+).*/\\1/')
            echo "${COMPREPLY[*]}"
        done
    """
    done = subprocess.run(["bash", "-c", press_tab], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.stdout.splitlines() == ["topic", "truncate", "--format", "parquet"]
