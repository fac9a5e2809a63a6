"""`skidway completion`. The scripts are those of cyclopts, made from the commands' own signatures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from cyclopts import App

HELP = """Print a script that makes Tab complete commands and options in your shell.

```
skidway completion bash > ~/.local/share/bash-completion/completions/skidway
skidway completion zsh > "${fpath[1]}/_skidway"
skidway completion fish > ~/.config/fish/completions/skidway.fish
```
"""


def command_for(app: App) -> Callable[..., None]:
    def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
        """Print a completion script.

        Args:
            shell: The shell that is to read the script.
        """
        print(app.generate_completion(shell=shell))

    return completion
