"""`skidway mirror` and `skidway topic promote`."""

from __future__ import annotations

import os
import ssl
import time
from collections import deque
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Group, Parameter

from skidway.client import InvalidArgumentError, Security, TopicDescription
from skidway.client import _checks as check
from skidway.client._connection import io_thread
from skidway.client._credentials import credentials_for
from skidway.client.cli.errors import CommandFailed, UsageError
from skidway.client.cli.jobs import serve_metrics
from skidway.client.cli.options import DEFAULT_CONNECTION, Connection, Flag, Json, at_least
from skidway.client.cli.output import count, note, progress, show_json
from skidway.client.cli.signals import Stop, stop_on_signals
from skidway.client.cli.units import format_duration, format_size

if TYPE_CHECKING:
    from skidway.client._mirror.mirror import Mirror
    from skidway.client._mirror.source import Source
    from skidway.client._mirror.status import Status

Patterns = Annotated[tuple[str, ...], Parameter(metavar="PATTERN", show_default=False)]

_KAFKA = "kafka://"
_POLL_SECONDS = 0.1
_REPORT_SECONDS = 10.0


@Parameter(name="*", group=Group("Source", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class SourceLogin:
    """How to reach the source. Any of these turns TLS on, unless `--source-plaintext` is given.

    Args:
        source_tls: Use TLS, and trust the public CAs.
        source_ca_file: Use TLS, and trust the CAs in this PEM file.
        source_user: Log in as this user.
        source_secret_file: The user's secret. Or put it in SKIDWAY_SOURCE_SECRET.
        source_mechanism: For Kafka: how to log in with SASL.
        source_plaintext: For Kafka: log in without TLS, as on a SASL_PLAINTEXT port.
        source_cert_file: Log in with this client certificate.
        source_key_file: The certificate's key.
    """

    source_tls: Flag = False
    source_ca_file: str | None = None
    source_user: str | None = None
    source_secret_file: str | None = None
    source_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    source_plaintext: Flag = False
    source_cert_file: str | None = None
    source_key_file: str | None = None

    def open(self, text: str, timeout: float) -> Source:
        is_kafka = text.strip().lower().startswith(_KAFKA)
        try:
            addresses = check.addresses(text.strip()[len(_KAFKA) if is_kafka else 0 :].replace(_KAFKA, "").rstrip("/"))
            return self._kafka(addresses) if is_kafka else self._skidway(addresses, timeout)
        except InvalidArgumentError as error:
            raise UsageError(f"the source: {error} See `skidway mirror --help`.") from None

    @property
    def _secret(self) -> str | None:
        if self.source_user is None or self.source_secret_file is not None:
            return None
        return os.environ.get("SKIDWAY_SOURCE_SECRET", "").strip("\r\n") or None

    def _skidway(self, addresses: tuple[str, ...], timeout: float) -> Source:
        from skidway.client._mirror.skidway_source import SkidwaySource

        if self.source_plaintext or self.source_mechanism != "PLAIN":
            raise UsageError("--source-plaintext and --source-mechanism are for Kafka: write kafka://HOST:PORT")
        security = Security(
            ca_file=self.source_ca_file,
            user=self.source_user,
            secret=self._secret,
            secret_file=self.source_secret_file,
            cert_file=self.source_cert_file,
            key_file=self.source_key_file,
        )
        return SkidwaySource(addresses, credentials_for(None if self == _NO_LOGIN else security), timeout)

    def _kafka(self, addresses: tuple[str, ...]) -> Source:
        from skidway.client._mirror.kafka.login import Login
        from skidway.client._mirror.kafka.source import KafkaSource

        secret = self._secret
        if self.source_secret_file is not None:
            secret = Path(self.source_secret_file).read_text("utf-8-sig", "replace").strip("\r\n")
        if (self.source_user is None) != (not secret):
            raise UsageError("give both --source-user and its secret, in --source-secret-file or SKIDWAY_SOURCE_SECRET")
        tls = None if self.source_plaintext or self == _NO_LOGIN else self._tls()
        if tls is None and (self.source_tls or self.source_ca_file or self.source_cert_file):
            raise UsageError("--source-plaintext turns TLS off, which the other options need: leave one out")
        login = Login(tls=tls, mechanism=self.source_mechanism, user=self.source_user, secret=secret or "")
        return KafkaSource(addresses, login)

    def _tls(self) -> ssl.SSLContext:
        from skidway.wire.direct.dialling import tls_context

        files = "--source-ca-file"
        try:
            context = tls_context(None if self.source_ca_file is None else Path(self.source_ca_file).read_bytes())
            if self.source_cert_file is not None:
                files = "--source-cert-file and --source-key-file"
                context.load_cert_chain(self.source_cert_file, self.source_key_file, password="")
        except (ssl.SSLError, ValueError):
            raise UsageError(f"{files}: use the PEM form, not a Java keystore, and no password") from None
        except OSError as error:
            raise UsageError(f"{files}: {error.strerror}") from None
        return context


_NO_LOGIN = SourceLogin()


def mirror(
    source: str,
    /,
    *,
    topic: Patterns = (),
    exclude: Patterns = (),
    group: Patterns = (),
    to_end: Flag = False,
    replicas: int | None = None,
    skip_deleted: Flag = False,
    metrics_listen: Annotated[str | None, Parameter(metavar="HOST:PORT")] = None,
    json: Json = False,
    login: SourceLogin = _NO_LOGIN,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """Copy topics from Kafka or another Skidway, with their offsets and their groups' commits.

    Args:
        source: `kafka://HOST:PORT` for Kafka, or `HOST:PORT` for Skidway. Join several addresses with commas.
        topic: Copy the topics that match, such as `'orders-*'`. May be repeated. The default is all of them.
        exclude: Leave out the topics that match. May be repeated.
        group: Copy the commits of the groups that match. May be repeated. The default is all of them.
        to_end: Stop once all that the source holds now has been copied.
        replicas: For the topics that are made here. The default is one on each broker, up to 3.
        skip_deleted: Go on if the source has deleted records before they were copied.
        metrics_listen: Serve Prometheus metrics at this address.
    """
    from skidway.client._mirror.mirror import Mirror, Plan
    from skidway.client._mirror.status import StatusCollector
    from skidway.client._mirror.writer import MirrorWriter

    at_least("--replicas", replicas, 1)
    timeout, notes = connection.seconds, deque[str]()
    plan = Plan(
        topics=topic,
        excluded=exclude,
        groups=group,
        replicas=replicas,
        to_end=to_end,
        skip_deleted=skip_deleted,
        timeout=timeout,
    )
    writer = MirrorWriter(check.addresses(connection.bootstrap), credentials_for(connection.security), timeout)
    running = Mirror(login.open(source, timeout), writer, plan, notes.append)
    if metrics_listen is not None:
        serve_metrics(metrics_listen).register(StatusCollector(lambda: running.status))
    with stop_on_signals(patient=True) as stop:
        job = io_thread.Job(running.run())
        try:
            _follow(running, job, notes, stop, with_bar=to_end)
        finally:
            job.cancel()
            job.ended.wait()
            while notes:
                note(notes.popleft())
    if not stop.requested:
        job.result()
    elif to_end:
        raise KeyboardInterrupt
    status = running.status
    if json:
        groups = {"groups": status.groups, "groups_left_out": status.groups_left_out}
        show_json({"topics": [asdict(each) for each in status.topics], **groups})
    else:
        note(_summary(status))
    if to_end and status.groups_left_out:
        raise CommandFailed(
            f"the commits of {count(len(status.groups_left_out), 'group')} were not copied: mend the cause above, or "
            "choose the groups with --group"
        )


def _follow(running: Mirror, job: io_thread.Job[None], notes: deque[str], stop: Stop, *, with_bar: bool) -> None:
    """Prints what happens, and how far the mirror is whenever that has changed, but at most every few seconds."""
    reported, reported_at, largest_lag = "", -_REPORT_SECONDS, 1
    with progress("Mirroring", 1.0, wanted=with_bar) as update:
        while not job.ended.wait(_POLL_SECONDS) and not stop.requested:
            while notes:
                note(notes.popleft())
            status = running.status
            if not status.topics or status.lag is None:
                continue
            largest_lag = max(largest_lag, status.lag)
            update(1 - status.lag / largest_lag, status.records)
            if time.monotonic() - reported_at >= _REPORT_SECONDS and (line := _summary(status)) != reported:
                if reported or not with_bar:
                    note(line)
                reported, reported_at = line, time.monotonic()


def _summary(status: Status) -> str:
    size = format_size(sum(topic.size_bytes for topic in status.topics))
    lag = "not known" if status.lag is None else f"{status.lag:,}"
    return (
        f"Copied {count(status.records, 'record')} ({size}) of {count(len(status.topics), 'topic')}, "
        f"and the commits of {count(len(status.groups), 'group')}. The lag is {lag}."
    )


def promote(
    name: str,
    /,
    *more: Annotated[str, Parameter(show=False)],
    json: Json = False,
    connection: Connection = DEFAULT_CONNECTION,
) -> None:
    """End the mirroring of topics, so that they take writes. This cannot be undone.

    Whatever the mirror has not copied by now stays behind, so run `skidway mirror --to-end` first if you can.

    ```
    skidway topic promote orders invoices
    ```

    Args:
        name: One topic or several.
    """
    report = []
    with connection.admin() as admin:
        topics = [admin.describe_topic(each) for each in dict.fromkeys((name, *more))]
        if ordinary := [topic.name for topic in topics if topic.mirror is None]:
            raise CommandFailed(f"topic {ordinary[0]!r} is not mirrored, so no topic was promoted")
        for topic in topics:
            promoted = admin.promote_topic(topic.name)
            report.append({"name": topic.name, "promoted": promoted, "lag": topic.mirror and topic.mirror.lag})
            if not json:
                note(
                    f"Promoted topic {topic.name}. {_lag(topic)}"
                    if promoted
                    else f"Topic {topic.name} takes writes already."
                )
    if json:
        show_json(report)


def describe_mirror(topic: TopicDescription) -> str | None:
    if topic.mirror is None:
        return None
    if topic.mirror.promoted:
        return f"It was mirrored from {topic.mirror.source}, and has been promoted."
    return f"It is mirrored from {topic.mirror.source}, and takes no other writes. {_lag(topic)}"


def _lag(topic: TopicDescription) -> str:
    found = topic.mirror
    if found is None or found.lag is None or found.silent_seconds is None:
        return "Its lag is not known."
    return (
        f"Its lag was {found.lag:,} when the mirror last reported, {format_duration(round(found.silent_seconds))} ago."
    )
