"""The program in a bot's process: loads the bot, connects, and runs its `main` once."""

import asyncio
import contextlib
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

import msgspec

from polybus.bots.messages import LAUNCH_VARIABLE, MAX_ACCOUNTS, Ending, Launch, Progress
from polybus.client import Account, Client, connect
from polybus.client.bot import BotError, load_bot
from polybus.client.bot_errors import format_traceback, is_cluster_away, summarise
from polybus.wire.bots import MAX_ERROR_LENGTH


class Host:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._file, self._progress = launch, Path(launch.file), Progress()
        self._socket = socket.socket(fileno=launch.progress_descriptor)
        self._socket.set_inheritable(False)
        self._is_signalled = False

    def run(self) -> int:
        params = {name.replace("-", "_"): value for name, value in self._launch.params.items()}
        try:
            main = load_bot(self._file, params, convert_all=True)
        except BotError as error:
            print(error, file=sys.stderr)
            return self._end("unusable", str(error))
        except (Exception, SystemExit) as error:
            return self._fail("unusable", error)
        try:
            asyncio.run(self._run_main(main))
        except SystemExit as error:
            if error.code:
                return self._fail("crashed", error)
        except BaseException as error:
            if not (self._is_signalled and isinstance(error, asyncio.CancelledError)):
                return self._fail("cluster_away" if is_cluster_away(error) else "crashed", error)
        # The service knows when it has asked for the end. Anyone else's signal is a reason to start again.
        return self._end("crashed", "it was ended by a signal") if self._is_signalled else self._end("finished", None)

    async def _run_main(self, main: Callable[[Client], Coroutine[Any, Any, object]]) -> None:
        task = asyncio.current_task()

        def stop() -> None:
            if task and not self._is_signalled:
                self._is_signalled = True
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        async with self._connect() as client:
            client.on_account = self._note_account
            self._progress.is_running = True
            self._send()
            await main(client)

    def _connect(self) -> Client:
        launch = self._launch
        options: dict[str, Any] = {"name": f"bot-{launch.name}", "user": launch.user, "password": launch.password}
        if launch.tls_ca_file or any(url.startswith("tls:") for url in launch.servers):
            options["tls"] = ssl.create_default_context(cafile=launch.tls_ca_file)
        return connect(launch.servers, heartbeat_secs=launch.heartbeat_secs, **options)

    def _note_account(self, account: Account) -> None:
        print(f"The account {account.name} trades {'LIVE' if account.mode == 'live' else 'on paper'}.", file=sys.stderr)
        accounts = self._progress.accounts
        if account.name not in accounts and len(accounts) < MAX_ACCOUNTS:
            accounts.append(account.name)
            self._send()

    def _fail(self, ending: Ending, error: BaseException) -> int:
        print(format_traceback(error), file=sys.stderr)
        return self._end(ending, summarise(error, self._file))

    def _end(self, ending: Ending, error: str | None) -> int:
        self._progress.ending = ending
        self._progress.error = error and error[: 2 * MAX_ERROR_LENGTH].encode(errors="backslashreplace").decode()
        self._send()
        return int(ending != "finished")

    def _send(self) -> None:
        with contextlib.suppress(OSError):  # without the service, this process is about to be ended
            self._socket.send(msgspec.json.encode(self._progress))


if __name__ == "__main__":
    sys.exit(Host(msgspec.json.decode(os.environ.pop(LAUNCH_VARIABLE), type=Launch)).run())
