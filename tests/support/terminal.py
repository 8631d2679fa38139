"""Drives `llama` by keyboard in a pseudo-terminal, and reads the screen as a person would."""

import re
import time

import pexpect
import pyte

from support.cli import PROGRAM, environment
from support.processes import HANG_SECONDS

ENTER, UP, DOWN, TAB, ESCAPE, CTRL_C, CTRL_D = "\r", "\x1b[A", "\x1b[B", "\t", "\x1b", "\x03", "\x04"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Terminal:
    def __init__(self, *arguments, env=None, columns=160, rows=70, term="xterm", program=PROGRAM):
        env = {key: value for key, value in (env or environment()).items() if key not in ("COLUMNS", "LINES")}
        command, size = [*program[1:], *map(str, arguments)], (rows, columns)
        self._child = pexpect.spawn(program[0], command, env={**env, "TERM": term}, encoding="utf-8", dimensions=size)
        self._child.delaybeforesend = None
        self.screen = pyte.Screen(columns, rows)
        self.screen.write_process_input = self._child.send  # answers the program's "where is the cursor?"
        self._stream = pyte.Stream(self.screen)
        self.raw = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self._child.close(force=True)
        except pexpect.ExceptionPexpect:  # it has been killed, but is still waiting for the disk
            self._child.wait()

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    @property
    def typed(self):
        """The cursor's line, up to the cursor."""
        return self.screen.display[self.screen.cursor.y][: self.screen.cursor.x]

    def _read_until(self, is_done, wanted):
        deadline = time.monotonic() + HANG_SECONDS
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
        """Presses the keys once the cursor waits at that question."""
        waiting = rf"(?i)(\? )?({question}|.* \({question}\)) \[.*\]:? "
        self._read_until(lambda: re.fullmatch(waiting, self.typed), f"question {question}")
        self.press(keys)

    def answer(self, question, text=""):
        self.at(question, text + ENTER)
        seen = len(self.raw)
        self._read_until(lambda: len(self.raw) > seen, "echo")

    def choose(self, option):
        """Takes the menu's line that starts with these words, or has them as its key."""
        pointer = r"Use arrow keys[\s\S]*» (.+)"
        self.see(pointer)
        while not re.match(
            rf"(?i)(\S+( \S+)*  +)?{re.escape(option)}( |$)", current := re.search(pointer, self.text)[1]
        ):
            self.press(DOWN)
            self.see(rf"» (?!{re.escape(current[:30])})\S")
        self.press(ENTER)

    def say(self, keys):
        self._read_until(lambda: self.typed == ">>> ", "prompt")
        self.press(keys)

    def finish(self):
        self._read_until(lambda: self._child.flag_eof, "exit")
        self._child.wait()
        assert "Traceback" not in self.text and "bug of its own" not in self.text, self.text
        return self._child.exitstatus
