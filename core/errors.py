"""Failures that the user can act on. Any other exception is a bug of ours."""


class UserError(Exception):
    """A failure that the user can mend. It carries the problem, the next step and the program's exit code."""

    exit_code = 1

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}".strip()


class BadInputError(UserError):
    """An answer, flag, file or request is wrong."""

    exit_code = 2


class MachineError(UserError):
    """This machine lacks the memory, tool or device."""

    exit_code = 3


class ContextLengthError(BadInputError):
    """A prompt doesn't fit in the model's context, `max_seq_len`."""


class OptionError(BadInputError):
    """One option of a request is wrong, or can't be honoured."""

    def __init__(self, option: str, problem: str, fix: str = "") -> None:
        super().__init__(problem, fix)
        self.option = option


class BusyError(UserError):
    """Too many requests are waiting. The same request may succeed later."""


def describe_os_error(error: OSError) -> str:
    return (error.strerror or str(error)).rstrip(".")
