"""Drives `llama` by keyboard in a pseudo-terminal, and reads the screen as a person would."""

import re
import time

import pexpect
import pyte

from support.cli import PROGRAM, environment

ENTER, UP, DOWN, TAB, CTRL_C, CTRL_D = "\r", "\x1b[A", "\x1b[B", "\t", "\x03", "\x04"
_ROWS, _COLUMNS = 70, 160
_PATIENCE_SECONDS = 90


class Terminal:
    def __init__(self, *arguments, env=None):
        env = {**(env or environment()), "TERM": "xterm"}
        command = [*PROGRAM[1:], *map(str, arguments)]
        self._child = pexpect.spawn(PROGRAM[0], command, env=env, encoding="utf-8", dimensions=(_ROWS, _COLUMNS))
        self._child.delaybeforesend = None
        self._screen = pyte.Screen(_COLUMNS, _ROWS)
        self._screen.write_process_input = self._child.send  # answers the program's "where is the cursor?"
        self._stream = pyte.Stream(self._screen)
        self.raw = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.close(force=True)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    def _read_until(self, is_done, wanted):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_done():
            assert time.monotonic() < deadline and not self._child.flag_eof, f"No {wanted} in:\n{self.text}"
            try:
                piece = self._child.read_nonblocking(65536, timeout=1)
            except (pexpect.TIMEOUT, pexpect.EOF):
                continue
            self.raw += piece
            self._stream.feed(piece)

    def see(self, pattern):
        self._read_until(lambda: re.search(pattern, self.text), repr(pattern))

    def press(self, keys):
        self._child.send(keys)

    def at(self, question, keys):
        """Presses the keys once the screen ends with that question, still unanswered."""
        self.see(rf"\? {question} +\[[^\n]*\]$")
        self.press(keys)

    def answer(self, question, text=""):
        self.at(question, text + ENTER)

    def choose(self, option):
        pointer = r"Use arrow keys[\s\S]*» (\S+)"
        self.see(pointer)
        while (current := re.search(pointer, self.text)[1]) != option:
            self.press(DOWN)
            self.see(rf"» (?!{current}\b)\S")
        self.press(ENTER)

    def say(self, keys):
        self.see(r"\n>>>$")
        self.press(keys)

    def finish(self):
        self._read_until(lambda: self._child.flag_eof, "exit")
        self._child.wait()
        assert "Traceback" not in self.text and "bug of its own" not in self.text, self.text
        return self._child.exitstatus
