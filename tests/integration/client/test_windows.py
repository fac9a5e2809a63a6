"""The client, its commands and the pytest plugin in a Python from which what Windows lacks has been taken away."""

from tests.integration.client.support import program, run

# The standard library and gRPC choose their own code by platform, so they are imported before it is changed.
WINDOWS = """
import asyncio, importlib.metadata, multiprocessing.connection, os, select, signal, ssl, subprocess, sys, uuid
import cyclopts, grpc, pytest, rich.console, rich.progress
for module in ("fcntl", "resource", "termios", "pwd", "grp"):
    sys.modules[module] = None
for module, names in {
    os: "fork register_at_fork getuid pread O_DIRECTORY O_NONBLOCK",
    signal: "SIGHUP SIGKILL SIGSTOP SIGCONT SIGPIPE SIGALRM SIGQUIT SIGUSR1 setitimer",
    select: "poll PIPE_BUF POLLERR POLLHUP",
    asyncio.SelectorEventLoop: "add_signal_handler",
}.items():
    for name in names.split():
        delattr(module, name)
del select.select  # There it takes only sockets.
sys.platform = "win32"
"""


def test_the_client_and_its_commands_work_and_the_broker_s_commands_say_why_they_do_not(admin, address, name):
    admin.create_topic(name)
    source = """
        import pkgutil, skidway.client
        from skidway.broker.commands.main import build_command, run

        for module in pkgutil.walk_packages(skidway.client.__path__, "skidway.client."):
            __import__(module.name)
        Producer(argv[0]).send(argv[1], "first").result()
        codes = [run(build_command(), [*command, argv[1], "--bootstrap", argv[0]]) for command in (
            ["produce"], ["consume", "--to-end", "--group", argv[1]]
        )]
        codes += [run(build_command(), command) for command in (
            ["serve", "--listen", "127.0.0.1:1"], ["dev"], ["dump", "data"], ["set-voters"]
        )]
        print(codes)
    """
    with program(source, address, name, first=WINDOWS) as process:
        out, err = process.communicate("second\n", timeout=60)
    assert out == "first\nsecond\n[0, 0, 1, 1, 1, 1]\n", err
    assert err.count("skidway: a Skidway broker does not run on Windows. Run it in WSL 2") == 4


def test_the_plugin_loads_and_its_fixtures_say_why_they_cannot_work(tmp_path):
    source = """
        from skidway.broker.testing import _plugin

        class Paths:
            def mktemp(self, name):
                return argv[0]

        for fixture in (_plugin.skidway_broker, _plugin.skidway_cluster):
            try:
                next(fixture.__wrapped__(Paths()))
            except RuntimeError as error:
                print(error)
    """
    assert run(source, tmp_path, first=WINDOWS)[0].count("broker does not run on Windows") == 2
